import pytest

import chaos


def test_a_short_storm(tiny_folder):
    outcomes = chaos.run(tiny_folder, requests=2400, seed=1)
    assert outcomes.total() == 2400
    assert set(outcomes) == {"finished", "cancelled", "timed out", "abandoned", "failed by injection"}


@pytest.mark.parametrize("runner", ["fused", "paged", "native"])
def test_loading_and_closing_over_and_over_beside_a_busy_process(tiny_folder, runner):
    with chaos.busy_processes(1):
        chaos.churn(tiny_folder, 4, runner)
