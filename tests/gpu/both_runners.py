"""What the `paged` and `cuda` runners must both do."""

from support import Gate, assert_matches_transformers, random_tokens, reference_model

_SCORED = {"max_tokens": 5, "ignore_eos": True, "logprobs": 20}


def assert_serves(handle, model, lengths=(3, 9, 18)):
    with Gate(handle) as gate:
        futures = [handle.submit(random_tokens(lengths[0]), **_SCORED)]
        gate.wait()  # so that the next step has both a decode and prefills
        futures += [handle.submit(random_tokens(length, length), **_SCORED) for length in lengths[1:]]
    for future in futures:
        assert_matches_transformers(model, future.result())


def assert_adapters_share_a_replay(handle, folder, replays, some_modules):
    from tiny_lora import adapt  # imports peft, which a GPU's machine may lack

    models = {
        False: reference_model(folder),
        "a": adapt(folder, r=3),
        "b": adapt(folder, r=20, target_modules=some_modules),
    }
    for name in "ab":
        handle.load_lora(name, models[name])
    replays.clear()
    with Gate(handle):
        futures = {lora: handle.submit(random_tokens(4), lora=lora, **_SCORED) for lora in models}
    for lora, future in futures.items():
        assert_matches_transformers(models[lora], future.result())
    assert 3 in replays
