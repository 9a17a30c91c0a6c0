"""Formulas as MathML, which browsers typeset with no script, style sheet or font of ours."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from html import escape

from math_core import LatexError, LatexToMathML

# The converter takes up to 2.5 KB of the thread's stack for each level, and any command or brace may open one.
_MOST_COMMANDS_AND_BRACES = 400
_DEFINES_MACRO = re.compile(r"\\(?:[egx]?def|let|\w*command|Declare\w*)(?![A-Za-z])")  # which could nest without bound
_FONTS = "math,'Cambria Math','STIX Two Math','Latin Modern Math','Noto Sans Math','DejaVu Math TeX Gyre',serif"
# What models write, in the spelling that the converter takes.
_RESPELLINGS: dict[str, str | Callable[[re.Match[str]], str]] = {
    r"(\\[\s\S])|([%$])": lambda match: match[1] or f"\\{match[2]}",  # no model means a comment
    r"\\mbox\b": r"\\text",
    r"\\text(?:bf|it|tt|rm)?\{[^{}]*\}": lambda match: re.sub(r"(?<!\\)[_&#]", r"\\\g<0>", match[0]),
    r"\\tag\{([^{}]*)\}": r"\\qquad\\text{(\1)}",
    r"(\\(?:begin|end))\{(?:split|eqnarray\*?)\}": r"\1{aligned}",
    r"(\\(?:begin|end)\{(?:align|equation|gather))\}": r"\1*}",  # or each would be number 1
}
_converter = LatexToMathML(fancy_error=False, allow_unreliable_rendering=True)


@functools.lru_cache(maxsize=1024)  # a growing reply draws its last blocks again and again
def formula_html(source: str, latex: str, is_display: bool) -> str:
    """`source` has the delimiters. It is what shows if the formula cannot be typeset."""
    is_bounded = latex.count("\\") + latex.count("{") <= _MOST_COMMANDS_AND_BRACES and not _DEFINES_MACRO.search(latex)
    try:
        mathml = _mathml(latex, is_display) if is_bounded else None
    except LatexError:
        mathml = None
    if mathml is None:
        return f'<code style="white-space:pre-wrap">{escape(source)}</code>'
    # In a notebook that it does not trust, Jupyter removes MathML's tags and keeps their text, so x^2 would read "x2".
    # That text is then of size 0, and the source, which only a tag of MathML's hides, shows in its place.
    place = "display:block;overflow:auto hidden;padding:6px 0" if is_display else ""
    style = f"min-width:max-content;font-size:1.05rem;font-family:{_FONTS}"
    typeset = mathml.replace("<math", f'<math style="{style}"', 1)
    return (
        f'<span dir="ltr" style="font-size:0;{place}" title="{escape(source)}">{typeset}</span>'
        f'<math style="display:none"><mtext>{escape(source)}</mtext></math>'
    )


def _mathml(latex: str, is_display: bool) -> str:
    for written, meant in _RESPELLINGS.items():
        latex = re.sub(written, meant, latex)
    if "\\\\" in latex and "\\begin" not in latex:  # outside an environment, the lines would run together
        kind = "aligned" if re.search(r"(?<!\\)&", latex) else "gathered"
        latex = rf"\begin{{{kind}}}{latex}\end{{{kind}}}"
    mathml = _converter.convert_with_local_state(latex, displaystyle=is_display)
    # Chromium draws no <menclose>, and a model boxes its final answer.
    mathml = re.sub(r'<menclose notation="([^"]*)">', lambda m: f'<mrow style="{_style_of(m[1])}">', mathml)
    return mathml.replace("</menclose>", "</mrow>")


def _style_of(notation: str) -> str:
    stroke = "linear-gradient(to top left,transparent 46%,currentcolor 48%,currentcolor 52%,transparent 54%)"
    return f"background:{stroke}" if "strike" in notation else "border:1px solid;padding:.25em"
