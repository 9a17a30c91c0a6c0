"""Tiny random vision models, transformers' answers from them, and pictures to ask about."""

import base64
import copy
import io
import json

import numpy as np
import torch
import transformers
from PIL import Image, ImageDraw

from tiny import BOS, EOS, make_tokenizer, shake_the_rest
from tiny_families import GEMMA_3, QWEN_3_5, QWEN_3_5_MOE

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
ONE_TILE = {"mm_processor_kwargs": {"do_image_splitting": False}}
_TEXT = {
    "vocab_size": 430,
    "hidden_size": 48,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2**15,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": 0,
}
_TOWER = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 3, "num_attention_heads": 2}
_TOWER |= {"image_size": 32, "patch_size": 8}


def _template(image):
    """Like the real ones, it takes only lists of parts."""
    return (
        "{% for m in messages %}<|turn|>{{ m.role }}\n{% for p in m.content %}"
        f"{{% if p.type == 'image' %}}{image}{{% else %}}{{{{ p.text }}}}{{% endif %}}"
        "{% endfor %}</s>{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
    )


def _either_template(image):
    """Gemma 3's and Qwen3.5's serve text models too, and so also take a string."""
    either = "{% for p in ([{'text': m.content}] if m.content is string else m.content) %}"
    return "{{ bos_token }}" + _template(image).replace("{% for p in m.content %}", either)


def _tokenizer(*specials):
    tokenizer = make_tokenizer(template=None)
    tokenizer.add_tokens(list(specials), special_tokens=True)
    return tokenizer, tokenizer.convert_tokens_to_ids(list(specials))


def _idefics(family, text):
    tokenizer, ids = _tokenizer("<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>")
    kind = transformers.Idefics3ImageProcessorPil if family == "idefics3" else transformers.SmolVLMImageProcessorPil
    images = kind(size={"longest_edge": 96}, max_image_size={"longest_edge": 32})
    # In some releases, transformers' SmolVLM needs a tile's tokens to be a multiple of the patch size.
    patch_size, tokens = (8, 4) if family == "idefics3" else (4, 16)
    processor = transformers.Idefics3Processor(images, tokenizer, tokens, _template("<image>"))
    tower = _TOWER | {"patch_size": patch_size}
    return {"text_config": text, "vision_config": tower, "image_token_id": ids[0], "pad_token_id": 0}, processor


def _llava(family, text):
    tokenizer, ids = _tokenizer("<image>")
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})
    processor = transformers.LlavaProcessor(images, tokenizer, 8, "default", _template("<image>\n"), "<image>", 1)
    tower = _TOWER | {"model_type": "clip_vision_model"}
    return {"text_config": text, "vision_config": tower, "image_token_index": ids[0]}, processor


def _qwen(family, text):
    tokenizer, ids = _tokenizer("<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>")
    images = transformers.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 256, "longest_edge": 2400})

    class WithoutVideo(transformers.Qwen2VLProcessor):  # the video processor needs torchvision
        def check_argument_for_proper_class(self, *_):
            pass

    template = _either_template if family.startswith("qwen3_5") else _template
    processor = WithoutVideo(images, tokenizer, None, template("<|vision_start|><|image_pad|><|vision_end|>"))
    tower = {"depth": 2, "num_heads": 2, "patch_size": 4}
    if family.startswith("qwen3_5"):
        tower |= {"hidden_size": 32, "intermediate_size": 40, "out_hidden_size": 48, "num_position_embeddings": 16}
        text |= QWEN_3_5_MOE if "moe" in family else QWEN_3_5
    elif family == "qwen2_vl":
        tower |= {"embed_dim": 32, "hidden_size": 48}
    else:
        tower |= {"hidden_size": 32, "intermediate_size": 40, "out_hidden_size": 48}
        tower |= {"window_size": 16, "fullatt_block_indexes": [1]}
    rope = {"type": "mrope", "mrope_section": [1, 2, 3], "rope_theta": 30.0}  # so low that every axis matters
    names = ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id")
    text = {"rope_parameters": rope} | {name: value for name, value in text.items() if name != "model_type"}
    return {"text_config": text, "vision_config": tower, **dict(zip(names, ids, strict=True))}, processor


def _gemma3(family, text):
    names = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    tokenizer, ids = _tokenizer(*names.values())
    tokenizer.add_tokens(["\n\n", "\n\n\n", "\n\n\n\n"])  # as Gemma has, so that an image's margins join the text's
    tokenizer._set_model_specific_special_tokens(names)
    images = transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
    processor = transformers.Gemma3Processor(images, tokenizer, _either_template("<start_of_image>"), 16)
    settings = dict(zip(("image_token_index", "boi_token_index", "eoi_token_index"), ids, strict=True))
    settings |= {"text_config": text | GEMMA_3 | {"model_type": "gemma3_text"}, "mm_tokens_per_image": 16}
    return settings | {"vision_config": _TOWER | {"patch_size": 4, "vision_use_head": False}}, processor


class TinyVision:
    def __init__(self, folder, family, language="llama", *, tied=False, old_names=True, tower=None, **text):
        describe = _qwen if "qwen" in family else {"llava": _llava, "gemma3": _gemma3}.get(family, _idefics)
        settings, self.processor = describe(
            family, _TEXT | {"model_type": language, "tie_word_embeddings": tied} | text
        )
        settings["vision_config"] = settings["vision_config"] | (tower or {})
        with torch.random.fork_rng(), torch.no_grad():
            torch.manual_seed(0)
            config = transformers.AutoConfig.for_model(family, tie_word_embeddings=tied, **copy.deepcopy(settings))
            self.model = transformers.AutoModelForImageTextToText.from_config(config).eval()
            for name, parameter in self.model.named_parameters():
                parameter.normal_(1.0 if "norm" in name or "ln_" in name else 0.0, 0.2)
            shake_the_rest(self.model)
        self.model.save_pretrained(folder, save_original_format=old_names)
        if family in ("gemma3", "qwen3_5", "qwen3_5_moe"):  # as they are published
            self.processor.tokenizer.chat_template = self.processor.chat_template
        self.processor.tokenizer.save_pretrained(folder)
        self.processor.image_processor.save_pretrained(folder)
        (folder / "chat_template.json").write_text(json.dumps({"chat_template": self.processor.chat_template}))
        self.folder = folder


def assert_matches_transformers(model, processor, messages, output):
    """The same prompt, the same greedy tokens, and logprobs that agree."""
    text = processor.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    images = [part["image"] for message in messages for part in message["content"] if part["type"] == "image"]
    inputs = processor(text=[text], images=images or None, return_tensors="pt", **_once(processor, text))
    assert output.prompt_token_ids == inputs["input_ids"][0].tolist()
    count = len(output.token_ids)
    theirs = model.generate(
        **inputs, max_new_tokens=count, eos_token_id=-1, output_logits=True, return_dict_in_generate=True
    )
    assert output.token_ids == theirs.sequences[0, -count:].tolist()
    ours = torch.tensor([step[token].logprob for token, step in zip(output.token_ids, output.logprobs, strict=True)])
    torch.testing.assert_close(ours, torch.cat(theirs.logits).log_softmax(-1).amax(-1), atol=1e-3, rtol=0)


def _once(processor, text):
    """As `apply_chat_template` does when it tokenizes."""
    return {"add_special_tokens": False} if text.startswith(processor.tokenizer.bos_token) else {}


def turn(*parts, role="user"):
    content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
    return {"role": role, "content": content}


def noise(width=50, height=40, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def disc(colour="red"):
    image = Image.new("RGB", (400, 300), "white")
    ImageDraw.Draw(image).ellipse((100, 50, 300, 250), fill=colour)
    return image


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(image):
    return f"data:image/png;base64,{base64.b64encode(saved(image)).decode()}"
