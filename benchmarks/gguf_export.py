"""Writes a Llama, SmolLM3 or Granite checkpoint as GGUF files, so that llama.cpp runs the same weights."""

from __future__ import annotations

import ctypes
import json
from pathlib import Path

import gguf
import llama_cpp
from safetensors.torch import load_file

_SILENCE = llama_cpp.llama_log_callback(lambda *_: None)
_ARCHITECTURES = {"llama": "llama", "smollm3": "smollm3", "granitemoe": "granitemoe", "granitemoehybrid": "granite"}
_GRANITE_SETTINGS = {
    "attention_multiplier": gguf.GGUFWriter.add_attention_scale,
    "embedding_multiplier": gguf.GGUFWriter.add_embedding_scale,
    "residual_multiplier": gguf.GGUFWriter.add_residual_scale,
    "logits_scaling": gguf.GGUFWriter.add_logit_scale,
    "num_local_experts": gguf.GGUFWriter.add_expert_count,
    "num_experts_per_tok": gguf.GGUFWriter.add_expert_used_count,
}
_GRANITE_MODULES = {
    "shared_mlp.input_linear": ("ffn_gate", "ffn_up"),
    "shared_mlp.output_linear": ("ffn_down",),
    "block_sparse_moe.input_linear": ("ffn_gate_exps", "ffn_up_exps"),
    "block_sparse_moe.output_linear": ("ffn_down_exps",),
    "block_sparse_moe.router.layer": ("ffn_gate_inp",),
}


def start_llama_cpp() -> None:
    llama_cpp.llama_log_set(_SILENCE, None)
    llama_cpp.llama_backend_init()


def write_models(folder: Path, scratch: Path) -> dict[str, Path]:
    start_llama_cpp()
    paths = {name: scratch / f"{name}.gguf" for name in ("F16", "Q8_0")}
    write_float16(folder, paths["F16"])
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0
    if llama_cpp.llama_model_quantize(bytes(paths["F16"]), bytes(paths["Q8_0"]), ctypes.byref(settings)):
        raise RuntimeError("llama.cpp could not quantize the model.")
    return paths


def write_float16(folder: Path, target: Path) -> Path:
    config = json.loads((folder / "config.json").read_text())
    layers, heads, kv_heads = (config[f"num_{key}"] for key in ("hidden_layers", "attention_heads", "key_value_heads"))
    writer = gguf.GGUFWriter(target, _ARCHITECTURES[config["model_type"]])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_block_count(layers)
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config.get("shared_intermediate_size") or config["intermediate_size"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // heads)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")  # the benchmark passes token ids
    for key, add in _GRANITE_SETTINGS.items():
        if config.get(key):
            add(writer, config[key])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    rotated_heads = {"q_proj": heads, "k_proj": kv_heads}
    for path in sorted(folder.glob("model*.safetensors")):
        for name, tensor in load_file(path).items():
            module = ".".join(name.split(".")[3:-1])
            if count := rotated_heads.get(name.split(".")[-2]):
                # llama.cpp rotates neighbouring elements of a head, and transformers its two halves.
                tensor = tensor.unflatten(0, (count, 2, -1)).transpose(1, 2).flatten(0, 2)
            targets = [f"blk.{name.split('.')[2]}.{part}.weight" for part in _GRANITE_MODULES.get(module, ())]
            stored = tensor.float() if tensor.ndim == 1 or "router" in name else tensor.half()
            if not targets:
                writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), stored.numpy())
                continue
            for own, part in zip(targets, stored.chunk(len(targets), -2), strict=True):
                writer.add_tensor(own, part.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target
