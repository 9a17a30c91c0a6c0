"""Bounds on one request, set far above real use. They keep a refusal quick and a step short."""

MAX_PROMPT_CHARACTERS = 2**24
MAX_CHARACTERS_PER_TOKEN = 16  # of the context, for a prompt of over ALWAYS_TOKENIZED_CHARACTERS
ALWAYS_TOKENIZED_CHARACTERS = 2**20
MAX_MESSAGES = 10_000
MAX_NESTED_VALUES = 2**17  # in a prompt's messages, and again in its template's variables
MAX_COMPLETIONS = 256
MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 1024
MAX_CACHE_SALT_CHARACTERS = 4096
MAX_LOGPROBS = 1024
MAX_LISTED_TOKENS = 2**20
MAX_CONTINUATIONS = 4096
MAX_TOOLS = 256
MAX_GRAMMAR_CHARACTERS = 2**18
MAX_GRAMMAR_DEPTH = 64
MAX_CHAINED_DEPTH = 800  # of all definitions or rules, since llguidance may recurse through each in turn
MAX_REGEX_CHARACTERS = 4096  # the time to compile one grows with the square of its length
MAX_LARK_CHARACTERS = 2**15
MAX_REPEATS = 100_000
MAX_OPTIONAL_PROPERTIES = 2400  # of one object: each is four of the 10,000 choices that the parser holds at a time
MAX_IMAGES = 64
MAX_IMAGE_PIXELS = 2**26
MAX_PROMPT_PIXELS = 2**28
MAX_FETCHED_BYTES = 64 * 2**20
MAX_LENS_TOKENS = 1024
MAX_LENS_ALTERNATIVES = 50
