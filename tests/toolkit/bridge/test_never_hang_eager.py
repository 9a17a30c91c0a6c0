"""The tests of callers, faults and processes again, on `paged` and `native`.

`make test ARGS="--runner paged tests/test_callers.py"` runs any whole file that way.
"""

import sys
import threading

import pytest
import test_callers
import test_faults
import test_process
from test_process import script  # noqa: F401

import chaos
from support import DEADLINE, ENDLESS, eventually, share


@pytest.fixture(scope="module", params=["paged", "native"])
def runner(request):
    return request.param


@pytest.fixture(scope="module")
def tiny(tiny_folder, runner):
    yield from share(tiny_folder, runner=runner)


for module, names in {
    test_callers: [
        "test_one_stream_moves_between_loops",
        "test_a_third_thread_cancels_and_the_blocked_reader_wakes_mid_step",
        "test_a_callback_may_submit_wait_and_cancel",
        "test_a_blocking_call_on_the_engines_thread_raises",
    ],
    test_faults: [
        "test_nan_logits_fail_one_request_and_spoil_no_cached_block",
        "test_a_request_that_fails_every_step_that_it_is_in",
        "test_steps_that_run_out_of_memory_are_retried_smaller",
        "test_the_engine_thread_dies",
        "test_close_wakes_every_waiter_without_waiting_for_the_step",
        "test_close_frees_threads_and_memory_despite_old_streams_and_tracebacks",
        "test_a_dropped_handle_shuts_down_once_its_requests_end",
    ],
}.items():
    globals().update({name: getattr(module, name) for name in names})


@pytest.mark.slow
@test_process.posix
def test_a_forked_child_serves_with_the_parents_weights(script):  # noqa: F811
    test_process.test_a_forked_child_serves_with_the_parents_weights(script)


@pytest.mark.slow
def test_a_good_guest(script):  # noqa: F811
    test_process.test_a_good_guest(script)


@pytest.mark.slow
def test_a_short_storm(tiny_folder, runner):
    outcomes = chaos.run(tiny_folder, requests=360, seed=1, runner=runner, num_jobs=40)
    assert outcomes.total() == 360
    assert {"finished", "timed out", "abandoned"} <= set(outcomes)


@pytest.mark.slow
def test_exit_and_close_give_up_a_step_between_layers(script):  # noqa: F811
    printed = script("""
        import transformers
        transformers.logging.disable_progress_bar()
        model = transformers.AutoModelForCausalLM.from_pretrained(FOLDER)
        stalling, in_first_layer, reached_second = threading.Event(), threading.Event(), []

        def stall(*arguments):
            if stalling.is_set():
                in_first_layer.set()
                while not handle.closed:
                    time.sleep(0.005)
                time.sleep(0.05)

        model.model.layers[0].register_forward_hook(stall)
        model.model.layers[1].register_forward_hook(lambda *arguments: stalling.is_set() and print("too far") or None)
        for closing in (True, False):
            stalling.clear(), in_first_layer.clear()
            handle = sideloop.load(model, tokenizer=FOLDER)
            stalling.set()
            stream = handle.stream("Hi")
            print(in_first_layer.wait(60))
            if closing:
                handle.close()
    """)
    assert printed == ["True", "True"]


@pytest.mark.parametrize("adapts", [True, False])
def test_a_starved_runner_shortens_the_switch_interval_until_it_is_idle(tiny_folder, load, adapts):
    handle, usual, seen, done = load(tiny_folder, adapt_switch_interval=adapts), sys.getswitchinterval(), set(), False

    def spin():
        while not done:
            seen.add(sys.getswitchinterval())

    busy = threading.Thread(target=spin)
    busy.start()
    try:
        with handle.stream("Hi", **ENDLESS) as stream:
            eventually(lambda: min(seen) < usual if adapts else len(stream.snapshot().token_ids) > 1)
        eventually(lambda: sys.getswitchinterval() == usual)
    finally:
        done = True
        busy.join(DEADLINE)
    assert len(seen) == 1 + adapts
