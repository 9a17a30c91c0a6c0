"""For each family on `fused`, tiny models in which every feature matters, after the published configs."""

import torch

FULL, SLIDING = "full_attention", "sliding_attention"
SCALES = {"embedding_multiplier": 12, "attention_multiplier": 0.11, "residual_multiplier": 0.263, "logits_scaling": 3}
GRANITE_4 = SCALES | {
    "layer_types": ["attention"] * 2,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "shared_intermediate_size": 70,
    "mamba_n_heads": 4,
    "position_embedding_type": "rope",
}
_PAD = {"pad_token_id": 0}
_YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 64}
_WINDOWS = {"num_hidden_layers": 3, "layer_types": [SLIDING, FULL, SLIDING], "sliding_window": 13}
_GEMMA = _WINDOWS | {"head_dim": 20, "query_pre_attn_scalar": 9}
GEMMA_3 = _GEMMA | {
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 100.0},
        FULL: {"rope_type": "linear", "rope_theta": 5000.0, "factor": 8.0},
    }
}
_GEMMA_4 = {"head_dim": 8, "global_head_dim": 24, "sliding_window": 13, "final_logit_softcapping": 4.0}
_GEMMA_4 |= {"layer_types": [SLIDING, FULL], "attention_k_eq_v": True, "num_global_key_value_heads": 1}
LAYER_INPUTS = _GEMMA_4 | {"hidden_size_per_layer_input": 10, "vocab_size_per_layer_input": 430}
_LONGROPE = {"rope_type": "longrope", "rope_theta": 500.0, "partial_rotary_factor": 0.5}
_LONGROPE |= {"short_factor": [1.0, 1.5, 2.0], "long_factor": [2.0, 9.0, 30.0]}
_EXPERTS = {"num_experts_per_tok": 3, "intermediate_size": 36}
QWEN_3_5 = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", FULL, "linear_attention"],
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 20,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 30.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 2, 1],
        "mrope_interleaved": True,
    },
}
QWEN_3_5_MOE = QWEN_3_5 | {"num_experts": 7, "num_experts_per_tok": 3}
QWEN_3_5_MOE |= {"moe_intermediate_size": 20, "shared_expert_intermediate_size": 30}
_LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", FULL, "conv"], "block_multiple_of": 8}

# By model_type. A family that is not here is tested with the defaults.
SETTINGS = {
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0},
    "gemma3_text": GEMMA_3,
    "gemma4_text": LAYER_INPUTS
    | {"num_hidden_layers": 5, "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL], "attention_k_eq_v": False}
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    "gemma4_unified_text": _GEMMA_4,
    "gpt_oss": _WINDOWS
    | _EXPERTS
    | {"num_local_experts": 6, "head_dim": 16, "rope_parameters": _YARN | {"truncate": False}},
    "granite": SCALES | {"attention_bias": True, "mlp_bias": True},
    "granitemoe": SCALES | _EXPERTS | {"num_local_experts": 6, "tie_word_embeddings": True},
    "granitemoehybrid": GRANITE_4 | {"tie_word_embeddings": True, "dtype": torch.bfloat16},
    "lfm2": _LFM2,
    "ministral3": {
        "head_dim": 16,
        "rope_parameters": _YARN | {"llama_4_scaling_beta": 0.4, "mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "mistral": {"sliding_window": 19},
    "mixtral": _EXPERTS | {"num_local_experts": 5, "sliding_window": 19, "router_jitter_noise": 0.01},
    "olmo2": _PAD,
    "olmo3": _WINDOWS | {"rope_parameters": {SLIDING: {"rope_type": "default", "rope_theta": 500.0}, FULL: _YARN}},
    "olmoe": _EXPERTS | {"num_experts": 20},
    "phi3": _PAD
    | {"rope_parameters": _LONGROPE, "original_max_position_embeddings": 400, "max_position_embeddings": 4000},
    "qwen3_5_moe_text": QWEN_3_5_MOE,
    "qwen3_5_text": QWEN_3_5,
    "qwen3_moe": {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 20, "norm_topk_prob": True}
    | {"num_hidden_layers": 3, "mlp_only_layers": [1], "head_dim": 20},
    "smollm3": _PAD | {"no_rope_layers": [1, 0]},
}

# Further settings of a family, each under a name.
VARIANTS = {
    "gemma 4 with experts": (
        "gemma4_text",
        _GEMMA_4
        | {"hidden_size_per_layer_input": 0, "enable_moe_block": True}
        | {"num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 20},
    ),
    "granite without positions": (
        "granitemoehybrid",
        GRANITE_4 | {"position_embedding_type": "nope", "attention_bias": True},
    ),
    "lfm2 with biases": ("lfm2", _LFM2 | {"conv_bias": True, "conv_L_cache": 5, "block_auto_adjust_ff_dim": False}),
    "phi 3 with a window": ("phi3", _PAD | {"sliding_window": 11, "num_key_value_heads": 4, "resid_pdrop": 0.1}),
    "qwen3-moe in bfloat16": ("qwen3_moe", SETTINGS["qwen3_moe"] | {"norm_topk_prob": False, "dtype": torch.bfloat16}),
    "smollm3 with a window": ("smollm3", SETTINGS["smollm3"] | {"use_sliding_window": True, "sliding_window": 7}),
}
