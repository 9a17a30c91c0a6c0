"""How each byte-level vocabulary cuts text into words before it merges. A GGUF file gives only the way's name."""

from __future__ import annotations

_CONTRACTION, _SPACES = "'s|'t|'re|'ve|'m|'ll|'d", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = rf"{_CONTRACTION}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|\s+(?!\S)"
_SIGNS, _THREE_DIGITS = r"\p{P}$+<=>^~|", "[0-9]{3}"


def _words(number: str, letter: str = r"\p{L}") -> str:
    return rf"(?i:{_CONTRACTION})|{_LEAD}[{letter}]+|{number}| ?[^\s{letter}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(number: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_LLAMA3, _TEKKEN = "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 lfm2", "tekken pixtral"
_PATTERNS = {  # applied in turn
    "default": [f"[{_SIGNS}]+", _GPT2, r"\p{N}+", _THREE_DIGITS],
    "falcon": [f"[{_SIGNS}`]+", _GPT2, _THREE_DIGITS],
    "gpt-2 phi-2 gigachat a.x-4.0 mellum exaone4 mpt olmo jais trillion granite-docling": [_GPT2],
    "starcoder refact command-r smollm codeshell exaone minerva-7b mellum2": [_DIGIT, _GPT2],
    f"{_LLAMA3} dbrx smaug-bpe chatglm-bpe glm4": [_words(_DIGITS)],
    "qwen2 deepseek-r1-qwen stablelm2 kormo megrez hunyuan solar-open": [_words(_DIGIT)],
    "qwen35": [_words(_DIGIT, r"\p{L}\p{M}")],
    _TEKKEN: [_cased_words(_DIGIT)],
    "gpt-4o llama4 kanana2 minimax-m2": [_cased_words(_DIGITS, f"(?i:{_CONTRACTION})?")],
    "bloom poro-chat gpt3-finnish": [r" ?[^(\s|.,!?\x{2026}\x{3002}\x{ff0c}\x{3001}\x{964}\x{6d4}\x{60c})]+"],
    "deepseek-coder": [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", r"[\x{800}-\x{9fa5}\x{ac00}-\x{d7ff}]+", _DIGIT],
}

SPLITS = {name: patterns for names, patterns in _PATTERNS.items() for name in names.split()}
ADDS_BOS = {*_LLAMA3.split(), *_TEKKEN.split()}  # unless the file says otherwise
WHOLE_WORDS_FIRST = {*ADDS_BOS, "glm4"}  # a word that is a token is not built up from merges
