"""What an adapter and a constraint cost in decode speed, beside a plain request on the same handle."""

from __future__ import annotations

import argparse
from functools import partial
from typing import Any

import peft
import transformers

import sideloop
from timing import interleave, report

_PROMPT, _TOKENS = "List some imaginary people as JSON, with a name, an age and a long biography for each.", 128
_PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}, "biography": {"type": "string"}},
    "required": ["name", "age", "biography"],
    "additionalProperties": False,
}


def decode_speed(handle: sideloop.Handle, **settings: Any) -> float:
    output = handle.generate(_PROMPT, max_tokens=_TOKENS, **settings)
    if len(output.token_ids) != _TOKENS or output.metrics.tokens_per_second is None:
        raise RuntimeError("A reply stopped early.")
    return output.metrics.tokens_per_second


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--runner", default="auto")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    transformers.utils.logging.disable_progress_bar()
    with sideloop.load(arguments.model, runner=arguments.runner, speculative=False) as handle:
        model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model)
        handle.load_lora("a", peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")))
        del model
        jobs: dict[str, dict[str, Any]] = {
            "sideloop": {"ignore_eos": True},
            "rank 16 on every linear layer": {"ignore_eos": True, "lora": "a"},
            "a JSON schema": {"json_schema": {"type": "array", "items": _PERSON, "minItems": 50}},
            "a regex": {"regex": r"([A-Z][a-z]*( [a-z]+){3,12}\. ){100}"},
        }
        speeds = interleave(
            {name: partial(decode_speed, handle, **job) for name, job in jobs.items()}, arguments.rounds
        )
        report(f"{arguments.model} on {handle.runner}, decoding (tokens/s)", speeds)


if __name__ == "__main__":
    main()
