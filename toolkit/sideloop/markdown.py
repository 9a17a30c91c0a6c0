"""Reading Markdown as language models write it, for programs that draw replies with markdown-it-py.

Plain Markdown loses characters that a model means: the stars of `2*3*4`, the backslashes of a formula or a path,
and the underscores of `__init__`.
"""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from markdown_it import MarkdownIt
    from markdown_it.rules_block import StateBlock
    from markdown_it.rules_core import StateCore
    from markdown_it.rules_inline import StateInline

__all__ = ["replies_plugin"]

_CLOSERS = {"$$": "$$", "\\[": "\\]", "\\(": "\\)", "$": "$"}
# No formula holds its own opener, so a text full of openers is still read in one pass.
_FORMULA = re.compile(
    r"""
      \$\$ (?P<double>   (?: [^\\$`] | \\. )+ ) \$\$ (?!\$)
    | \\\[ (?P<brackets> (?: [^\\`] | \\[^\[\]] )+ ) \\\]
    | \\\( (?P<round>    (?: [^\\`] | \\[^()] )+ ) \\\)
    | (?<![A-Za-z0-9$]) \$ (?P<single> (?: [^\\$`\n] | \\[^\n] )+ ) \$ (?![0-9$])
    """,
    re.VERBOSE | re.DOTALL,
)
_SIGN_OF_MATHS = re.compile(r"[\\^_={}+<>]|^\s*[A-Za-z](?:\(.*\))?\s*$")
_PROSE = re.compile(r"[^\W\d_]{3}[,.;:]? +[^\W\d_]{2}|[^\W\d_]{2}[,.;:]? +[^\W\d_]{3}|\*\*")  # "dx dy" is none
_BEGINS_AS_PRICE = re.compile(r"[\d.,]+[kKMB]?[,.;:]? +[^\W\d_]{2,}")
_ESCAPED_ON_PURPOSE = "*_`$|#[]<>~"  # before any other character, a backslash is itself
_DOUBLE_UNDERSCORE_NAME = re.compile(r"__[a-z][a-z0-9_]*?__(?!_)")
_STARS = re.compile(r"\*+")
_OPERAND_END, _OPERAND_START = re.compile(r"[A-Za-z0-9)\]]"), re.compile(r"[A-Za-z0-9(\[]|[-.][0-9]")
_LIST_ITEM = re.compile(r"([-+*]|\d+[.)]) ")
_HIDDEN_BAR = "\ufdd0"  # Unicode sets this aside for a program's own use
_TIGHT_BAR = re.compile(r"(?<! )\||\|(?! )")


def replies_plugin(parser: MarkdownIt) -> None:
    """Make a parser keep every character of a reply, and find its formulas. Pass it to `MarkdownIt.use`.

    A formula stands between `$`, `$$`, `\\(` and `\\)`, or `\\[` and `\\]`, and a price is none. It becomes an inline
    token of the type `formula`, for which you supply the drawing. Its `content` is its source with the delimiters,
    `meta["latex"]` the source without them, and `meta["is_display"]` whether it belongs on a line of its own.
    """
    parser.core.ruler.before("block", "hide_bars", _hide_bars)
    parser.core.ruler.after("block", "restore_bars", _restore_bars)
    may_interrupt = ["paragraph", "reference", "blockquote", "list"]
    parser.block.ruler.after("fence", "formula_block", _formula_block, {"alt": may_interrupt})
    parser.inline.ruler.before("escape", "formula", _formula)
    parser.inline.ruler.before("escape", "backslash", _backslash)
    parser.inline.ruler.before("emphasis", "not_emphasis", _not_emphasis)


def _is_formula(match: re.Match[str]) -> bool:
    """Dollars may be money or a shell's variables, and escaped brackets may be only brackets."""
    kind = match.lastgroup
    latex = match[kind or 0]
    if not latex.strip():
        return False
    has_sign = bool(_SIGN_OF_MATHS.search(latex))
    is_prose = not has_sign and bool(_PROSE.search(latex))
    if kind == "brackets":
        return not is_prose and not latex.isdigit()
    if kind != "single":
        return not is_prose
    if latex[0].isspace() != latex[-1].isspace():  # as in "$5 and $x"
        return False
    if latex[0].isspace():
        return has_sign and not _PROSE.search(re.sub(r"\\\w+(\{[^{}]*\})?", "", latex))
    is_price = "\\" not in latex and _BEGINS_AS_PRICE.match(latex)
    runs_into_name = match.string[match.end() : match.end() + 1].isalpha() and latex[-1] in "/:,-_.="  # "$HOME/$USER"
    return not (is_prose or is_price or runs_into_name or latex[-1] in "/(-")


def _formula(state: StateInline, silent: bool) -> bool:
    match = _FORMULA.match(state.src, state.pos, state.posMax)
    if match is None or not _is_formula(match):
        return False
    if not silent:
        token = state.push("formula", "", 0)
        token.content = match[0]
        token.meta = {"latex": match[match.lastgroup or 0], "is_display": match.lastgroup in ("double", "brackets")}
    state.pos = match.end()
    return True


def _formula_block(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    """Keep a formula of several lines in one paragraph, where a line such as "- b" or "=" would start another block.

    One that is still being written runs to the next blank line.
    """

    def line(number: int) -> str:
        return state.src[state.bMarks[number] + state.tShift[number] : state.eMarks[number]].rstrip()

    opener = line(first)[:2]
    if opener not in ("$$", "\\[") or state.is_code_block(first) or _CLOSERS[opener] in line(first)[2:]:
        return False
    if silent:
        return True
    closer = _CLOSERS[opener]

    def is_outside(number: int) -> bool:
        is_next_item = state.sCount[number] < state.blkIndent and _LIST_ITEM.match(line(number))
        return bool(is_next_item) or line(number).startswith(("```", "\\["))

    stop = next((n for n in range(first + 1, end) if is_outside(n) or closer in line(n)), end)
    blank = next((n for n in range(first + 1, stop) if not line(n)), stop)
    is_closed = stop < end and not is_outside(stop)
    # Across a blank line, only delimiters that stand alone belong together.
    is_whole = is_closed and (blank == stop or (line(first), line(stop)) == (opener, closer))
    state.line = stop + 1 if is_whole else blank
    state.push("paragraph_open", "p", 1).map = [first, state.line]
    text = state.push("inline", "", 0)
    text.content = "\n".join(filter(None, map(line, range(first, state.line))))
    text.map, text.children = [first, state.line], []
    state.push("paragraph_close", "p", -1)
    return True


def _keep(state: StateInline, text: str, silent: bool) -> bool:
    if not silent:
        state.pending += text
    state.pos += len(text)
    return True


def _backslash(state: StateInline, silent: bool) -> bool:
    pair = state.src[state.pos : min(state.pos + 2, state.posMax)]
    if pair[:1] != "\\" or len(pair) < 2 or pair[1] == "\n":
        return False
    opens_formula = pair == "\\[" and state.src[state.pos + 2 : state.pos + 3] in ("", " ", "\n", "\\")
    if pair[1] in _ESCAPED_ON_PURPOSE and not opens_formula:
        return False
    return _keep(state, pair if pair == "\\\\" or opens_formula else "\\", silent)


def _not_emphasis(state: StateInline, silent: bool) -> bool:
    """Stars between two operands multiply or raise them, and double underscores around a name belong to it."""
    source, start = state.src, state.pos
    if name := _DOUBLE_UNDERSCORE_NAME.match(source, start, state.posMax):
        return _keep(state, name[0], silent)
    stars = _STARS.match(source, start, state.posMax)
    if not (stars and start and _OPERAND_END.match(source, start - 1) and _OPERAND_START.match(source, stars.end())):
        return False
    is_open = len(stars[0]) > 1 and sum(each.marker == ord("*") and each.open for each in state.delimiters[-2:]) == 2
    closes_bold = is_open and not source[stars.end()].isdigit()  # as in "**bold**ly"
    return not closes_bold and _keep(state, stars[0], silent)


def _hide_bars(state: StateCore) -> None:
    """A table would take the bars of `$|x|$` for the edges of cells, and drop the cells that are then too many."""

    def hidden(match: re.Match[str]) -> str:
        return _TIGHT_BAR.sub(_HIDDEN_BAR, match[0]) if _is_formula(match) else match[0]

    if "|" in state.src and _HIDDEN_BAR not in state.src:
        state.env["hides_bars"] = True
        state.src = re.sub(r"(?m)^[ >]*\|.* \|.*", lambda row: _FORMULA.sub(hidden, row[0]), state.src)


def _restore_bars(state: StateCore) -> None:
    if state.env.pop("hides_bars", False):
        for token in state.tokens:
            token.content = token.content.replace(_HIDDEN_BAR, "|")
