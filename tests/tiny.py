"""Tiny random models and tokenizers, saved as ordinary model folders."""

import functools
import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

CORPUS = [
    "The quick brown fox jumps over the lazy dog, and then the dog sleeps in the sun.",
    "Why is the sky blue? system user assistant. Hello there, world! One two three four five.",
    "naïve café 日本語 日本語 の 文章 🙂 🙂 🙂",
] * 3
SPECIALS = ["<unk>", "<s>", "</s>", "<|turn|>"]
BOS, EOS, TURN = 1, 2, 3
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{{ opener | default('') }}{% endif %}"
)
VOCAB_SIZE = 411  # not a multiple of any vector width, and above both tokenizers' sizes


@functools.cache
def _definition(style):
    if style == "byte_level":
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            vocab_size=380, special_tokens=SPECIALS, initial_alphabet=alphabet, show_progress=False
        )
        backend.train_from_iterator(CORPUS, trainer)
    else:
        backend = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True))
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        backend.decoder = decoders.Sequence(steps)
        trainer = trainers.BpeTrainer(vocab_size=130, special_tokens=SPECIALS, show_progress=False)
        backend.train_from_iterator(CORPUS, trainer)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    definition = json.loads(backend.to_str())
    if style == "sentencepiece":
        vocab = definition["model"]["vocab"]
        vocab.update({f"<0x{byte:02X}>": len(vocab) + byte for byte in range(256)})
    return json.dumps(definition)


def make_tokenizer(style="byte_level", template=TEMPLATE):
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_definition(style)),
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
        chat_template=template,
    )


def shake_the_rest(model):
    """What a start near zero or one would leave without effect."""
    for name, tensor in model.state_dict().items():
        if name.endswith("layer_scalar"):
            tensor.uniform_(0.4, 0.9)
        elif name.endswith(("sinks", "A_log", "dt_bias")):
            tensor.normal_(0.0 if name.endswith("sinks") else -2.0, 1.5)  # some heads forget slowly
        elif name.endswith("gate_up_proj_bias"):
            tensor.normal_(0.0, 5.0)  # past gpt-oss's clamp


def save_model(
    folder, family="llama", *, dtype=torch.float32, tokenizer=None, shard_size="1GB", spread=0.2, **settings
):
    defaults = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 48,
        "intermediate_size": 100,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
    }
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **defaults | settings)
        model = transformers.AutoModelForCausalLM.from_config(config)
        # The stock start (zero biases, unit gains, faint weights) would hide a feature that is left out.
        for name, parameter in model.named_parameters():
            parameter.normal_(1.0 if "norm" in name or name.endswith("scale") else 0.0, spread)
        shake_the_rest(model)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    (tokenizer or make_tokenizer()).save_pretrained(folder)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
