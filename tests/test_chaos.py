import chaos


def test_a_short_storm(tiny_folder):
    outcomes = chaos.run(tiny_folder, requests=2400, seed=1)
    assert outcomes.total() == 2400
    assert set(outcomes) == {"finished", "cancelled", "timed out", "abandoned", "failed by injection"}
