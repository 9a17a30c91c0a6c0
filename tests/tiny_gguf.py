"""Tiny GGUF files of a Llama, written with the `gguf` package. The slow tests use llama.cpp's own tools."""

import json

import gguf
import numpy as np
import torch
import transformers

from sideloop_engine.checkpoints.gguf.blocks import BLOCK_TYPES
from tiny import BOS, EOS, SPECIALS, TEMPLATE, VOCAB_SIZE, make_tokenizer

HIDDEN, HEADS, KV_HEADS, LAYERS = 256, 4, 2, 2
MIX = {"token_embd": "Q6_K", "attn_v": "Q6_K", "attn_k": "Q8_0", "ffn_up": "Q4_0", "1.attn_output": "F16", "": "Q4_K"}


def random_blocks(kind, outputs, inputs, spread):
    """Any bytes are a valid block, given finite scales. The values then have about this standard deviation."""
    number, rng = gguf.GGMLQuantizationType[kind], np.random.default_rng(outputs + inputs)
    if kind not in BLOCK_TYPES:
        return gguf.quantize(rng.normal(0, spread, (outputs, inputs)).astype(np.float32), number)
    block, size = gguf.GGML_QUANT_SIZES[number]
    content = rng.integers(0, 256, (outputs, inputs // block * size), np.uint8)
    blocks = content.view(BLOCK_TYPES[kind].layout)
    if kind == "MXFP4":
        blocks["f0"] = rng.integers(-2, 1, blocks.shape) + 128 + round(np.log2(spread / 4))
    scales = [blocks[name] for name in blocks.dtype.names if blocks.dtype[name] == np.float16]
    for scale in scales:
        scale[:] = rng.normal(size=scale.shape)
    factor = spread / gguf.dequantize(content, number).std()
    for scale in scales:
        scale *= factor
    return content


def _write_tokenizer(writer, template):
    definition = json.loads(make_tokenizer().backend_tokenizer.to_str())["model"]
    tokens = sorted(definition["vocab"], key=definition["vocab"].get)
    kinds = [3] * len(SPECIALS) + [1] * (len(tokens) - len(SPECIALS)) + [5] * (VOCAB_SIZE - len(tokens))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens + [f"[PAD{i}]" for i in range(len(tokens), VOCAB_SIZE)])
    writer.add_token_types(kinds)
    writer.add_token_merges([" ".join(pair) for pair in definition["merges"]])
    writer.add_bos_token_id(BOS)
    writer.add_eos_token_id(EOS)
    writer.add_add_bos_token(True)
    writer.add_chat_template(template)


def save_gguf(path, mix=MIX, *, template=TEMPLATE, edit=lambda writer: None, **options):
    """Returns a transformers model with the same values. A tensor has the first type whose key is in its name."""
    config = transformers.LlamaConfig(
        vocab_size=VOCAB_SIZE,
        hidden_size=HIDDEN,
        intermediate_size=2 * HIDDEN,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        num_key_value_heads=KV_HEADS,
        tie_word_embeddings=True,
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    model, writer = transformers.LlamaForCausalLM(config).eval(), gguf.GGUFWriter(path, "llama", **options)
    writer.add_block_count(LAYERS)
    writer.add_context_length(512)
    writer.add_embedding_length(HIDDEN)
    writer.add_feed_forward_length(2 * HIDDEN)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    _write_tokenizer(writer, template)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, LAYERS)
    for seed, (name, parameter) in enumerate(model.named_parameters()):
        stored, rng = names.get_name(name, try_suffixes=(".weight",)), np.random.default_rng(seed)
        if parameter.ndim == 1:
            writer.add_tensor(stored, values := rng.normal(1, 0.2, HIDDEN).astype(np.float32))
        else:
            kind = gguf.GGMLQuantizationType[next(kind for key, kind in mix.items() if key in stored)]
            content = rng.permutation(random_blocks(kind.name, *parameter.shape, spread=0.08))
            writer.add_tensor(stored, content, raw_dtype=kind)
            values = gguf.dequantize(content, kind)
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbours, and transformers halves
            values = values.reshape(-1, HIDDEN // HEADS // 2, 2, HIDDEN).swapaxes(1, 2).reshape(values.shape)
        parameter.data = torch.tensor(values)
    edit(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return model
