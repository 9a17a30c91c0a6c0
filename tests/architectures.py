"""A tiny random model of every causal language model architecture in transformers."""

import copy
import dataclasses
import re

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.pytorch_utils import Conv1D

from tiny import BOS, EOS, VOCAB_SIZE

MODEL_TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
PAD = 0
WIDTH, LAYERS, HEADS, HEAD_SIZE, EXPERTS, WINDOW, POSITIONS = 64, 4, 4, 16, 8, 12, 512
MAX_PARAMETERS = 6_000_000


def _by_field(*rules):
    return {field: value for value, fields in rules for field in fields.split()}


# For fields that have a default. One that defaults to None is derived from the others, or is a feature left off.
SHRUNK = _by_field(
    (VOCAB_SIZE, "vocab_size vocab_size_per_layer_input unpadded_vocab_size shape_vocab_size pronunciation_vocab_size"),
    (VOCAB_SIZE, "encoder_hash_byte_group_vocab ngram_vocab_size_base"),
    (WIDTH, "hidden_size d_model n_embd emb_dim embed_dim embedding_dim hidden_size_global out_hidden_size"),
    (LAYERS, "num_hidden_layers num_layers n_layer n_layers num_blocks encoder_layers decoder_layers"),
    (LAYERS, "num_encoder_layers num_decoder_layers"),
    (HEADS, "num_attention_heads num_heads n_head n_heads attention_heads swa_num_attention_heads"),
    (HEADS, "encoder_attention_heads decoder_attention_heads num_encoder_attention_heads num_decoder_attention_heads"),
    (HEADS, "linear_num_heads linear_num_value_heads"),
    (2, "swa_num_key_value_heads linear_num_key_heads kv_n_heads"),
    (HEAD_SIZE, "head_dim swa_head_dim dim_head d_head d_kv kv_channels attention_head_size"),
    (HEAD_SIZE, "linear_head_dim linear_key_head_dim linear_value_head_dim"),
    (96, "intermediate_size intermediate_size_mlp dense_intermediate_size first_dense_intermediate_size d_inner"),
    (96, "ffn_dim encoder_ffn_dim decoder_ffn_dim ffn_hidden_size dff d_ff dim_ff feed_forward_size"),
    (96, "mlp_only_intermediate_size"),
    (32, "input_embedding_size output_embedding_size embedding_size shape_embed_dim pronunciation_embed_dim"),
    (POSITIONS, "max_position_embeddings n_positions n_ctx max_seq_len context_length max_target_positions"),
    (8, "rotary_dim hidden_size_per_layer_input laurel_rank adapter_rank hc_lowrank loop_gate_rank"),
    # Experts
    (32, "moe_intermediate_size expert_ffn_hidden_size router_hidden_size"),
    (48, "shared_intermediate_size shared_expert_intermediate_size shared_experts_intermediate_size"),
    (48, "moe_shared_expert_intermediate_size"),
    (2, "n_group num_expert_group"),
    (1, "topk_group first_k_dense_replace num_dense_layers num_shared_experts"),
    ([0], "mlp_only_layers"),
    # Latent attention
    (24, "kv_lora_rank q_lora_rank o_lora_rank"),
    (HEAD_SIZE, "qk_nope_head_dim"),
    (12, "v_head_dim"),
    (8, "qk_rope_head_dim"),
    # Windows and sparse attention. With few indexer heads, rectified scores tie at zero and top-k is arbitrary.
    (WINDOW, "sliding_window sliding_window_size window_size attention_window_size attention_chunk_size"),
    (WINDOW, "keep_window_size local_attention_window_len index_topk indexer_budget"),
    (2 * WINDOW, "local_attention rel_extent floor_scale log_scaling_n_floor"),
    (HEAD_SIZE, "index_head_dim indexer_head_dim"),
    (16, "index_n_heads indexer_n_heads"),
    (2, "max_window_layers interleave_moe_layer_step"),
    # Recurrent layers
    (8, "mamba_n_heads mamba_num_heads mamba_d_state ssm_state_size state_size"),
    (16, "mamba_head_dim mamba_chunk_size chunk_size"),
    (2, "mamba_n_groups n_groups attn_layer_period"),
    (1, "attn_layer_offset"),
    # Scales. A neutral one would hide being left out, and so would a cap that is never approached.
    (0.75, "logit_scale residual_multiplier"),
    (1.25, "logits_scaling logits_mup_width_multiplier routed_scaling_factor moe_routed_scaling_factor route_scale"),
    (2.0, "embedding_multiplier"),
    (0.3, "attention_multiplier"),
    (24, "query_pre_attn_scalar"),
    (8.0, "final_logit_softcapping logits_soft_cap output_logit_soft_cap"),
    (3.0, "attn_logit_softcapping"),
    (1.5, "swiglu_limit"),
    # Linear attention normalises outputs that can be near zero, which magnifies rounding errors.
    (1e-3, "rms_norm_eps"),
)
# For fields whatever their default.
FORCED = _by_field(
    (2, "num_key_value_heads num_experts_per_tok num_experts_per_token moe_k moe_topk moe_top_k top_k_experts"),
    (EXPERTS, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (WINDOW, "sliding_window"),
    (True, "is_decoder use_sliding_window use_qk_norm qk_layernorm scale_embedding"),
    (False, "use_mamba_kernels"),
    (BOS, "bos_token_id decoder_start_token_id"),
    (EOS, "eos_token_id"),
    (PAD, "pad_token_id"),
    (None, "forced_eos_token_id begin_suppress_tokens"),
)
# Lists with an entry for each layer.
LAYER_KINDS = ["layer_types", "layers_block_type", "mlp_layer_types", "indexer_types", "no_rope_layers"]
TOWER = re.compile("vision|audio|vq|depth")
TOWER_SHRUNK = _by_field(
    (1, "num_hidden_layers depth num_blocks num_global_layers conf_num_hidden_layers encoder_layers"),
    (WIDTH, "vision_output_dim projector_input_dim projector_output_dim output_channels mlp_dim"),
    (WIDTH, "adapter_in_dim adapter_input_size adapter_out_dim downsample_hidden_size"),
)

SLIDING_AND_FULL = ["sliding_attention", "full_attention"] * 2
LINEAR_AND_FULL = ["linear_attention", "full_attention"] * 2
INDEXED_AND_FULL = ["indexed_attention", "full_attention"] * 2
CONV_AND_FULL = ["conv", "full_attention"] * 2
DENSE_THEN_SPARSE = ["dense", "sparse", "sparse", "sparse"]
GEMMA4 = {"global_head_dim": 32, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
QWEN4_INDEXER = {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": WINDOW}
QWEN4_EXPERTS = QWEN4_INDEXER | {"indexer_compress_ratio": 4, "ple_layer_ids": [1], "ple_embed_dim": WIDTH}
# By the model type of a config or of a sub-config.
EXCEPTIONS = {
    "axk2": {"n_group": 2, "topk_group": 1},
    "bamba": {"attn_layer_indices": [1, 3]},
    "blt": {"num_hidden_layers": LAYERS},  # generate sizes its cache by this field, which the config lacks
    "cohere2_moe": {"mlp_layer_types": DENSE_THEN_SPARSE, "prefix_dense_intermediate_size": 80},
    "cohere_compass_text": {
        "layer_types": SLIDING_AND_FULL,
        "rope_parameters": {"sliding_attention": {"rope_type": "default", "rope_theta": 1e4}, "full_attention": None},
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 10000.0, "clip_qkv": 2.0}},
    "deepseek_v2": {"n_group": 2, "topk_group": 1, "topk_method": "group_limited_greedy"},
    "deepseek_v4": {
        "num_key_value_heads": 1,
        "head_dim": 32,
        "partial_rotary_factor": 0.25,
        "o_groups": 2,
        "index_topk": 4,
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 16},
    },
    "doge": {"sliding_window": None},  # it would hide the dynamic mask
    "dory": {
        "n_input_layers": 1,
        "n_recurrent_layers": 2,
        "n_output_layers": 1,
        "initializer_range": 1.0,
        "ngpt_alpha_init": 0.3,
    },
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {
        "head_dim": 24,
        "swa_num_attention_heads": 2,
        "swa_num_key_value_heads": 2,
        "swa_q_lora_rank": 24,
        "swa_kv_lora_rank": 32,
        "swa_head_dim": 32,
        "swa_qk_nope_head_dim": 24,
        "swa_v_head_dim": 12,
    },
    "dots3_note_vision_encoder": {"mlp_layer_types": ["dense"]},
    "falcon_h1": {"mamba_d_ssm": 128, "key_multiplier": 0.75, "ssm_multipliers": [0.8, 1.2, 0.9, 1.1, 0.7]},
    "gemma3n_text": {"num_kv_shared_layers": 2, "activation_sparsity_pattern": [0.95, 0.95, 0.0, 0.0]},
    "gemma4_text": GEMMA4 | {"enable_moe_block": True, "moe_intermediate_size": 32},
    "gemma4_unified_text": GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "glm_moe_dsa": {"indexer_types": ["full", "shared"] * 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": LINEAR_AND_FULL, "position_embedding_type": "rope"},
    "hunyuan_v1_dense": {"head_dim": HEAD_SIZE},
    "hunyuan_v1_moe": {"head_dim": HEAD_SIZE},
    "inkling2_loop_text": {"loop_layer_index_start": 1, "loop_layer_index_end": 3, "n_layers_per_attn_res_block": 1},
    "inkling2_text": {"n_layers_per_attn_res_block": 2},
    "inkling_text": {"mlp_layer_types": DENSE_THEN_SPARSE, "log_scaling_n_floor": 2 * WINDOW},
    "jamba": {"num_hidden_layers": 6, "attn_layer_period": 3},
    "kolibri1_1": {  # rounds keys and values to four bits, so a rounding error can grow into a large one
        "num_attention_heads": 16,
        "index_num_heads": 8,
        "index_topk": 8,
        "index_pool_size": 32,
        "index_compression": 4,
        "index_num_local_tokens": 4,
        "index_num_sink_tokens": 2,
    },
    "laguna": {"layer_types": SLIDING_AND_FULL, "num_attention_heads_per_layer": [6, 4, 6, 4]},
    "lfm2": {"layer_types": CONV_AND_FULL},
    "lfm2_moe": {"layer_types": CONV_AND_FULL},
    "longcat_flash": {"num_layers": 2, "zero_expert_num": 2},
    "mamba2": {"num_heads": 8},
    "mellum": {"layer_types": SLIDING_AND_FULL, "mlp_layer_types": DENSE_THEN_SPARSE},
    "mimo_v2_flash": {"head_dim": 24},
    "minicpm3": {"dim_model_base": 48, "scale_emb": 3},
    "minimax": {"block_size": 16},
    "minimax_m3_vl_text": {
        "layer_types": INDEXED_AND_FULL,
        "mlp_layer_types": DENSE_THEN_SPARSE,
        "index_n_heads": 2,
        "index_block_size": 4,
        "index_topk_blocks": 3,
    },
    "ministral": {"head_dim": HEAD_SIZE, "layer_types": SLIDING_AND_FULL},
    "ministral3": {
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 16.0,
            "original_max_position_embeddings": POSITIONS // 16,
            "llama_4_scaling_beta": 0.1,
        }
    },
    "mllama_text_model": {"cross_attention_layers": [2]},
    "olmo": {"clip_qkv": 2.0},
    "qwen4_exp_text": QWEN4_EXPERTS,
    "qwen4_moe_text": QWEN4_EXPERTS,
    "reformer": {"attn_layers": ["local"] * LAYERS, "axial_pos_shape": (16, 32), "axial_pos_embds_dim": (16, 48)},
    "xlm": {"causal": True},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},  # its cache rounds the key width up to 64
    "xmod": {"default_language": "en_XX"},
    "youtu": {"pad_token_id": None},  # loading zeroes the embedding of the pad token
    "zamba": {"layers_block_type": ["linear_attention", "hybrid"] * 2},
    "zamba2": {"use_shared_attention_adapter": True, "use_mem_rope": True, "num_key_value_heads": HEADS},
    "zaya": {"num_experts_per_tok": 1, "layer_types": ["hybrid_sliding", "hybrid"] * 2},
}
# For heads that read a hidden state far smaller than one.
HEAD_GAINS = {"dory": 8.0} | {model_type: 4.0 for model_type in MODEL_TYPES if model_type.startswith("qwen4")}


def _merge(settings, changes):
    merged = dict(settings)
    for name, value in changes.items():
        nested = isinstance(value, dict) and isinstance(merged.get(name), dict)
        merged[name] = _merge(merged[name], value) if nested else value
    return merged


def _small_settings(stock, tower=False):
    """The constructor arguments for a small config of the same class as `stock`."""
    defaults = {field.name: field.default for field in dataclasses.fields(stock)}
    shrunk = SHRUNK | TOWER_SHRUNK if tower else SHRUNK
    settings = {name: shrunk[name] for name, default in defaults.items() if name in shrunk and default is not None}
    settings |= {name: FORCED[name] for name in defaults if name in FORCED}
    if "kv_lora_rank" in settings:  # latent attention expands to every head, and head_dim is its rotary part
        settings["num_key_value_heads"] = HEADS
        if "head_dim" in settings:
            settings["head_dim"] = settings["qk_rope_head_dim"]
    for name in defaults:
        value = vars(stock).get(name)
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = _small_settings(value, tower or bool(TOWER.search(name)))
            if value.model_type:
                settings[name]["model_type"] = value.model_type
        elif name in LAYER_KINDS and value and not tower and len(kinds := list(dict.fromkeys(value))) > 1:
            # Attention kinds alternate while only the first feed-forward differs, so that the two do not line up.
            order = kinds + kinds[-1:] * LAYERS if name == "mlp_layer_types" else kinds * LAYERS
            settings[name] = order[:LAYERS]
    return _merge(settings, EXCEPTIONS.get(stock.model_type, {}))


def _fan_in(module, weight):
    if isinstance(module, Conv1D):
        return weight.shape[0]
    if isinstance(module, torch.nn.modules.conv._ConvNd):
        return weight[0].numel()
    return weight.shape[-1]


def _randomise(model):
    """The stock start (zero biases, unit gains, faint weights) would hide a feature that is left out."""
    for name, weight in model.named_parameters():
        module = model.get_submodule(name.rpartition(".")[0])
        if weight.ndim == 2 and (isinstance(module, torch.nn.Embedding) or module is model.get_output_embeddings()):
            if weight.requires_grad:  # the frozen ones are sinusoids, which are not saved
                weight.normal_(0.0, 0.2)
        elif name.endswith(("A_log", "dt_bias", "dt_proj.bias")):
            weight.normal_(-1.5, 0.5)  # a recurrent state that matters, and that lasts for tens of tokens
        elif weight.squeeze().ndim > 1 and not name.endswith("norm.weight"):
            # Strong branches make all the positions of a post-norm model alike.
            gain = 0.5 if name.endswith("output.dense.weight") else 1.0
            weight.normal_(0.0, gain * _fan_in(module, weight) ** -0.5)
        else:
            # Around the stock value, because a gain is stored either as itself or as its difference from one.
            offset = 0.0 if weight.any() else 1.0
            weight.add_(torch.randn_like(weight), alpha=0.1 if "bias" in name else 0.2)
            if "Norm" in type(module).__name__ and name.endswith("weight") and not re.search(r"\.\d+\.", name):
                # With tied embeddings and positive final gains, each token would predict itself.
                weight.copy_((weight + offset) * torch.randn_like(weight).sign() - offset)
    saved = model.state_dict()
    for name, buffer in model.named_buffers():
        if name.endswith("tid2eid"):  # the experts of each token, where routing is by lookup
            buffer.copy_(torch.rand(len(buffer), EXPERTS).argsort()[:, : buffer.shape[1]])
        elif name in saved and buffer.is_floating_point() and re.search("bias(es)?$|scalar$", name):
            buffer.add_(torch.randn_like(buffer), alpha=0.1)


def build(model_type, **overrides):
    """A seeded float32 model in eval mode. Overrides are config fields; a dict is merged into its sub-config."""
    config_class = transformers.CONFIG_MAPPING[model_type]
    settings = _merge(_small_settings(config_class()), overrides)
    auto_class = transformers.AutoModelForCausalLM
    if model_type == "mllama":  # its causal class loads from the whole model, but not from what it saves itself
        auto_class = transformers.AutoModelForImageTextToText

    def construct():
        config = config_class(**copy.deepcopy(settings))
        return auto_class.from_config(config, dtype=torch.float32, attn_implementation="eager")

    with torch.random.fork_rng(devices=[]), torch.no_grad():
        with torch.device("meta"):  # a size that no rule knows could otherwise fill the memory
            size = construct().num_parameters()
        if size > MAX_PARAMETERS:
            raise ValueError(f"{model_type} still has {size:,} parameters after shrinking")
        torch.default_generator.manual_seed(0)
        model = construct()
        _randomise(model)
        if model_type in HEAD_GAINS:
            model.get_output_embeddings().weight.mul_(HEAD_GAINS[model_type])
    return model.eval()
