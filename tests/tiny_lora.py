"""Random LoRA adapters for the tiny models."""

import peft
import torch

from support import assert_matches_transformers, random_tokens, reference_model

PROMPT = random_tokens(40)


SCORED = {"max_tokens": 8, "ignore_eos": True, "logprobs": 20}


def adapt(base, folder=None, seed=0, **options):
    """A PEFT model in eval mode, saved in `folder`."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        config = peft.LoraConfig(**{"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | options)
        model = peft.get_peft_model(reference_model(base, attn_implementation="eager"), config).eval()
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.data.normal_(0, 0.1)
    if folder:
        model.save_pretrained(folder)
    return model


def assert_serves(handle, model, **settings):
    assert_matches_transformers(model, output := handle.generate(PROMPT, **SCORED, **settings))
    return output
