"""The forms in which these families' checkpoints, configs and adapters come, and what is declined."""

import copy
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import sideloop
from sideloop_engine.families.registry import describe
from sideloop_engine.runners.packed.ropes import check_rope
from support import assert_matches_transformers, gist, random_tokens, reference_model, refused
from tiny import edit_json, make_tokenizer, save_model
from tiny_families import GRANITE_4, SETTINGS
from tiny_lora import adapt

SCORED = {"max_tokens": 6, "ignore_eos": True, "logprobs": 20}
PROMPT = random_tokens(41)


def save_family(folder, family, **changes):
    return save_model(folder, family, **copy.deepcopy(SETTINGS[family]) | changes)


def edit_weights(folder, tensors):
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "edited", {"format": "pt"})
    (folder / "edited").replace(folder / "model.safetensors")


@pytest.mark.parametrize("family", ["mixtral", "granitemoe", "qwen3_5_moe_text"])
def test_experts_are_read_under_their_old_and_their_new_names(family, tmp_path, load):
    old, model = save_family(tmp_path / "old", family), reference_model(tmp_path / "old")
    model.save_pretrained(tmp_path / "new", save_original_format=False)
    stored = [load_file(tmp_path / name / "model.safetensors") for name in ("old", "new")]
    assert stored[0].keys() != stored[1].keys()
    handle = load(tmp_path / "new", tokenizer=old)
    expected = gist(load(old).generate(PROMPT, **SCORED))
    assert gist(handle.generate(PROMPT, **SCORED)) == expected
    handle.update_weights({name: -tensor for name, tensor in stored[0].items()})
    assert gist(handle.generate(PROMPT, **SCORED)) != expected
    handle.update_weights(stored[0])
    assert gist(handle.generate(PROMPT, **SCORED)) == expected


def test_misshapen_and_missing_experts_are_named(tmp_path):
    for family, message in (
        ("gpt_oss", r"experts.gate_up_proj in .* \(6, 48, 72\).*\(6, 48, 80\)"),
        ("mixtral", "experts.0"),
    ):
        edit_json(save_family(tmp_path / family, family) / "config.json", intermediate_size=40)
        refused(message, tmp_path / family)
    tensors = load_file(save_family(tmp_path, "olmoe") / "model.safetensors")
    edit_weights(tmp_path, {name: tensor for name, tensor in tensors.items() if "1.mlp.experts.7.up" not in name})
    refused("lack model.layers.1.mlp.experts.7.up_proj", tmp_path)


def test_gemma_4s_unused_keys_and_values_are_left_alone(tmp_path, load):
    tensors = load_file(save_family(tmp_path, "gemma4_text") / "model.safetensors")
    edit_weights(tmp_path, tensors | {"model.layers.4.self_attn.k_proj.weight": torch.ones(48, 48)})
    assert load(tmp_path).runner == "fused"


def test_phis_leftover_code_is_passed_over_unless_it_is_asked_for(tmp_path, load):
    code = {"AutoModelForCausalLM": "microsoft/Phi-3-mini-4k-instruct--modeling_phi3.Phi3ForCausalLM"}
    edit_json(save_family(tmp_path, "phi3") / "config.json", auto_map=code, attention_bias=False, interpolate_factor=1)
    assert_matches_transformers(reference_model(tmp_path), load(tmp_path, runner="fused").generate(PROMPT, **SCORED))
    refused("unless trust_remote_code", tmp_path, runner="fused", trust_remote_code=True)


_YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 8192, "beta_fast": 32, "beta_slow": 1}
AS_PUBLISHED = {  # keys that older releases of transformers wrote, or that only other engines read
    "gemma2": {"hidden_act": "gelu_pytorch_tanh", "cache_implementation": "hybrid", "sliding_window_size": 4096},
    "gemma3_text": {"rope_local_base_freq": 10000, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    | {"sliding_window_pattern": 6, "rope_theta": 1e6},
    "gpt_oss": {
        "experts_per_token": 4,
        "initial_context_length": 4096,
        "swiglu_limit": 7.0,
        "router_aux_loss_coef": 0.9,
    },
    "lfm2": {
        "block_ff_dim": 6656,
        "block_use_swiglu": True,
        "conv_dim": 2560,
        "full_attn_idxs": [2, 5],
        "num_heads": 32,
    },
    "olmo3": {"rope_scaling": _YARN | {"attention_factor": 1.2079}, "rope_theta": 500000},
    "phi3": {"partial_rotary_factor": 0.75, "sliding_window": 262144, "max_position_embeddings": 131072}
    | {"rope_scaling": {"type": "longrope", "short_factor": [1.0] * 36, "long_factor": [2.0] * 36}},
    "qwen3_5_moe_text": {
        "attn_output_gate": True,
        "full_attention_interval": 4,
        "mlp_only_layers": [],
        "mtp_num_hidden_layers": 1,
    },
    "qwen3_moe": {"max_window_layers": 48, "sliding_window": None, "use_sliding_window": False, "head_dim": 128},
}


@pytest.mark.parametrize("family", AS_PUBLISHED)
def test_a_config_as_it_is_published_is_accepted(family):
    spec = describe(config := transformers.AutoConfig.for_model(family, **copy.deepcopy(AS_PUBLISHED[family])), None)
    list(map(check_rope, spec.ropes))
    assert len(spec.blocks) == config.num_hidden_layers


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("granitemoehybrid", GRANITE_4 | {"num_local_experts": 2, "num_experts_per_tok": 1}, "num_local_experts=2"),
        ("granitemoehybrid", GRANITE_4 | {"layer_types": ["mamba", "attention"]}, "layer_types"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention=True"),
        ("gemma2", {"hidden_activation": "gelu"}, "hidden_activation='gelu'"),
        ("olmoe", {"clip_qkv": 1.0}, "clip_qkv=1.0"),
        ("mixtral", {"num_experts_per_tok": 9}, "choosing 9 of 5 experts"),
    ],
)
def test_what_is_not_implemented_is_declined_by_name(family, changes, reason, tmp_path):
    refused(reason, save_family(tmp_path, family, **changes), runner="fused")


@pytest.mark.parametrize(
    ("family", "path", "name", "value"),
    [
        ("granite", "layers.1", "residual_multiplier", 2.0),
        ("gemma2", "layers.0.self_attn", "attn_logit_softcapping", 0.5),
        ("gemma3_text", "layers.0.input_layernorm", "eps", 0.5),
        ("gemma3_text", "embed_tokens", "embed_scale", torch.tensor(2.0)),
        ("gemma3_text", "layers.0.mlp", "act_fn", torch.nn.SiLU()),
        ("olmoe", "layers.0.mlp.gate", "norm_topk_prob", True),
        ("smollm3", "layers.1.self_attn", "use_rope", 1),
    ],
)
def test_a_live_model_with_an_edited_module_goes_to_another_runner(family, path, name, value, tmp_path, load):
    model = reference_model(save_family(tmp_path, family), attn_implementation="eager")
    setattr(model.model.get_submodule(path), name, value)
    handle = load(model, tokenizer=make_tokenizer())
    assert (handle.runner, name in handle.runner_reason) == ("paged", True)
    assert_matches_transformers(model, handle.generate(PROMPT, **SCORED))


def test_an_adapter_on_experts_is_refused_by_name(tmp_path, load):
    handle = load(folder := save_family(tmp_path / "base", "qwen3_moe"))
    model = adapt(folder, tmp_path / "new", target_modules=["q_proj"], target_parameters=["mlp.experts.down_proj"])
    with pytest.raises(sideloop.LoadError, match="target_parameters"):
        handle.load_lora("new", tmp_path / "new")
    assert_matches_transformers(model, load(model, tokenizer=folder).generate(PROMPT, **SCORED))

    (old := tmp_path / "old").mkdir()  # as PEFT saved one when each expert was a module
    (old / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "target_modules": ["up_proj"]}))
    name = "base_model.model.model.layers.0.mlp.experts.3.up_proj"
    halves = {f"{name}.lora_A.weight": torch.ones(2, 48), f"{name}.lora_B.weight": torch.ones(20, 2)}
    save_file(halves, old / "adapter_model.safetensors")
    with pytest.raises(sideloop.LoadError, match=r"experts\.3\.up_proj, and experts take no adapter"):
        handle.load_lora("old", old)
