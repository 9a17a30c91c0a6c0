"""A family reads its config into a spec, or declines it."""

import pytest
import transformers

from sideloop_engine.families import llama, registry
from sideloop_engine.families.config import Config, DeclinedError, Family
from sideloop_engine.families.layers import Parameter, count_weights
from sideloop_engine.families.parts import FULL, attention, decoder, layer_types, mlp
from sideloop_engine.families.spec import difference
from sideloop_engine.protocol.stage import Stage
from support import reference_model, runner_of
from tiny import edit_json, save_model


def spec_of(family, **settings):
    return registry.describe(transformers.AutoConfig.for_model(family, **settings), None)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_a_spec_names_every_tensor_with_its_shape(family, tmp_path, load):
    model = reference_model(save_model(tmp_path, family))
    spec = registry.describe(model.config, [type(model).__name__])
    linears = [*spec.linears, spec.embedding, spec.head]
    shapes = {f"{linear.name}.weight": (linear.outputs, linear.inputs) for linear in linears}
    shapes |= {f"{linear.name}.bias": (linear.outputs,) for linear in linears if linear.bias}
    shapes |= {parameter.name: parameter.shape for parameter in spec.find(Parameter)}
    assert shapes == {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    assert runner_of(load(tmp_path)).adaptable == load(tmp_path, runner="paged")._host.model().runner.adaptable


def test_a_key_that_a_family_overlooks_declines_only_when_it_is_not_at_its_default(monkeypatch):
    def forgetful(config):
        return decoder(config, layer_types(config, FULL), lambda name, _: (attention(config, name), mlp(config, name)))

    monkeypatch.setitem(registry.families(), "llama", Family("llama", "LlamaForCausalLM", forgetful))
    assert spec_of("llama") == llama.describe(Config(transformers.LlamaConfig()))
    with pytest.raises(DeclinedError, match="mlp_bias=True"):
        spec_of("llama", mlp_bias=True)


def test_a_config_class_that_lacks_a_key_declines():
    class OwnConfig(transformers.PreTrainedConfig):
        model_type = "llama"

    with pytest.raises(DeclinedError, match="a config without num_hidden_layers"):
        registry.describe(OwnConfig(), None)


def test_notes_and_training_settings_in_a_config_keep_it_on_fused(folder, load):
    notes = {"unsloth_fixed": True, "transformers.js_config": {"dtype": "q4"}, "is_llama_config": True}
    training = {"attention_dropout": 0.1, "initializer_range": 0.5, "pretraining_tp": 2, "use_cache": False}
    edit_json(folder / "config.json", **notes, **training, rope_interleaved=False, sliding_window=None, pad_token_id=0)
    assert load(folder).runner == "fused"


def test_stages_share_out_the_blocks_and_the_last_pays_for_the_head():
    whole = spec_of("llama", num_hidden_layers=12, vocab_size=200_000)
    first, last = (whole.cut(Stage(number, 2)) for number in range(2))
    assert first.blocks + last.blocks == whole.blocks
    assert sum(a.cached_values_per_token for a in first.attentions + last.attentions) == 12 * 2 * 4096
    assert count_weights(first.linears) == pytest.approx(count_weights([*last.linears, last.head]), rel=0.05)


@pytest.mark.parametrize(
    ("settings", "told"),
    [
        ({"rms_norm_eps": 0.5}, "the epsilon of model.layers.0.input_layernorm is 0.5, and was 1e-06"),
        ({"num_key_value_heads": 8}, "the kv_heads of model.layers.0.self_attn is 8, and was 32"),
        ({"num_hidden_layers": 3}, "the blocks of the model number 3, and numbered 32"),
        ({"vocab_size": 7}, "the slices of model.embed_tokens is (7,), and was (32000,)"),
    ],
)
def test_a_difference_is_named(settings, told):
    assert difference(spec_of("llama"), spec_of("llama", **settings)) == told


def test_tying_the_embeddings_makes_no_other_model():
    assert spec_of("llama", tie_word_embeddings=True) == spec_of("llama")
