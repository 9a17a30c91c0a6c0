"""Bounds on one request, set far above real use. They keep a refusal quick and a step short."""

MAX_PROMPT_CHARACTERS = 2**24
MAX_MESSAGES = 10_000
MAX_COMPLETIONS = 256
MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 1024
MAX_LOGPROBS = 1024
MAX_LISTED_TOKENS = 2**20
