"""When another library renames a private member, models still load, and still give the right results."""

import json
import os

import pytest

from jupyter import running_kernel
from mock_hub import REPO
from support import TESTS, run_python, slow

COST_NOTHING = [
    *("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set", "_forward_hooks", "_forward_pre_hooks"),
    *("_backward_hooks", "_backward_pre_hooks", "_state_dict_hooks", "_load_state_dict_pre_hooks", "tree_leaves"),
    *("_supports_attention_backend", "_keys_to_ignore_on_load_unexpected", "_should_skip_dynamo", "bytes_to_unicode"),
]
KEEP_THE_RUNNERS = [
    "XetSessionHolder",
    "FunctionCache",
    "_schema",
    "_can_set_attn_implementation",
    "_keep_in_fp32_modules",
]
COST_A_RUNNER = {  # and then, the runners of a live model and of one with a hook
    "_global_forward_hooks": ["paged", "paged"],
    "_global_forward_pre_hooks": ["paged", "paged"],
    "TorchDispatchMode": ["fused", "native"],
    "_attn_implementation": ["fused", "native"],
}
USUAL_RUNNERS = ["fused", "paged"]

SCRIPT = """
    import copy, json, sys
    tests, repository, names = sys.argv[1], sys.argv[2], set(sys.argv[3:])
    sys.path.insert(0, tests)
    import renaming
    renaming.hide_the_c_queue()
    met = renaming.rename(*names - {"_version"})
    if "_version" in names:
        renaming.hide_the_version_counter()
    import sideloop, sweep, torch, transformers
    from support import assert_matches_transformers, reference_model

    def check(handle, model):
        assert_matches_transformers(model, handle.generate(list(range(5, 45)), max_tokens=3, logprobs=3, temperature=0))
        return handle.runner

    with sideloop.load(repository) as handle:
        model, tokenizer = reference_model(repository), transformers.AutoTokenizer.from_pretrained(repository)
        assert check(handle, model) == "fused"
    with sideloop.load(model, tokenizer=tokenizer) as handle:
        runners = [check(handle, model)]
        with torch.no_grad():
            model.model.layers[0].mlp.up_proj.weight[3, 3] += 9
        check(handle, model)
    model.model.norm.register_forward_hook(lambda module, inputs, output: -output)
    with sideloop.load(model, tokenizer=tokenizer) as handle:
        runners.append(check(handle, model))
        model.model.layers[0].mlp.register_forward_pre_hook(lambda module, inputs: 2 * inputs[0])
        check(handle, model)
        with torch.nn.modules.module.register_module_forward_hook(
            lambda module, inputs, output: 2 * output if isinstance(module, torch.nn.Embedding) else None
        ):
            check(handle, model)

    rescaling = sweep.build("rwkv", rescale_every=1).train()  # which writes to its weights when it runs in eval mode
    before = copy.deepcopy(rescaling.state_dict())
    with sideloop.load(rescaling, tokenizer=tokenizer) as handle:
        torch.testing.assert_close(rescaling.state_dict(), before, rtol=0, atol=0)
        check(handle, copy.deepcopy(rescaling).eval())
    assert met >= names - {"_version"}, names - met
    print(json.dumps(runners))
"""


@pytest.mark.parametrize(
    ("names", "runners"),
    [
        ([*COST_NOTHING, *KEEP_THE_RUNNERS], USUAL_RUNNERS),
        ([*COST_A_RUNNER, "get_xet_session", "_version", "_update_model_kwargs_for_generation"], ["native", "native"]),
        slow(COST_NOTHING, USUAL_RUNNERS),
        slow(["sigint_abort", "_version"], USUAL_RUNNERS),
        *(slow([name], runners) for name, runners in COST_A_RUNNER.items()),
    ],
    ids=lambda value: f"{value[0]}..{value[-1]}",
)
def test_models_load_and_follow_their_weights_and_hooks(names, runners, hub, tiny_folder, tmp_path):
    hub.uses_xet = True
    hub.publish({path.name: path.read_bytes() for path in tiny_folder.iterdir()})
    settings = {
        "HF_ENDPOINT": hub.url,
        "HF_HOME": str(tmp_path),
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HUB_OFFLINE": "0",
    }
    done = run_python(SCRIPT, TESTS, REPO, *names, env=settings)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == runners


def test_a_notebook_loads_a_model_and_shows_a_chat(tiny_folder, tmp_path, monkeypatch):
    names = {"shell_stream", "_msg_callback", "_instances"}
    (tmp_path / "sitecustomize.py").write_text(f"import renaming; met = renaming.rename(*{names})")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), str(TESTS)]), prepend=os.pathsep)
    with running_kernel() as kernel:
        kernel.run(f"import sideloop, sitecustomize; handle = sideloop.load({str(tiny_folder)!r})")
        kernel.run("display(handle, sideloop.notebook.ChatWidget(handle))")
        assert kernel.run("print(len(handle.generate('Hi', max_tokens=3, ignore_eos=True).token_ids))") == "3"
        assert kernel.run(f"print(sitecustomize.met == {names})") == "True"
