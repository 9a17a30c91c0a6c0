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

# No formula holds its own opener, so a text full of openers is still read in one pass.
_FORMULA = re.compile(
    r"""
      \$\$ (?P<double>   (?: [^\\$`] | \\. )+ ) \$\$ (?!\$)
    | \\\[ (?P<brackets> (?: [^\\`] | \\[^\[\]] )+ ) \\\]
    | \\\( (?P<round>    (?: [^\\`] | \\[^()] )+ ) \\\)
    | (?<!\$) \$ (?P<single> (?: [^\\$`\n] | \\[^\n] )+ ) \$ (?!\$)
    """,
    re.VERBOSE | re.DOTALL,
)
_CODE_SPAN = re.compile(r"`[^`]+`")
_SIGN_OF_MATHS = re.compile(r"[\\^_={}+<>]")
_COMMAND = re.compile(r"\\[A-Za-z]+(\{[^{}]*\})?")
_PROSE = re.compile(r"[^\W\d_]{3}[,.;:]? +[^\W\d_]{2}|[^\W\d_]{2}[,.;:]? +[^\W\d_]{3}|\*\*")  # "dx dy" is none
_WORD = re.compile(r"[^\W\d_]{2}")
_BEGINS_AS_PRICE = re.compile(r"[\d.,]+[kKMB]?[,.;:]? +[^\W\d_]{2,}")
_ENDS_IN_JOINT = re.compile(r"(?<![\^_])[-/(:>]\Z")  # as between "$5-$10", "$HOME/$USER" or "$this->$name"
_LIST_ITEM = re.compile(r"([-+*]|\d+[.)]) ")

# Before any other character, a backslash is itself.
_ESCAPE_ON_PURPOSE = re.compile(r"\\[*_`$|#\]<>~%&!\n]|\\\[(?![\s\\]|\Z)|(?<=\d)\\\. |\\- ")
_REST_OF_WINDOWS_PATH = re.compile(r"(?<=\b[A-Za-z]:)\\[^\s`*\])]+")
_NOT_EMPHASIS = re.compile(r"__[a-z][a-z0-9_]*?__(?!_)|(?<=\()\*(?=\))")  # as in __init__ and COUNT(*)
# Chinese and Japanese have no spaces, so there a double star between two words is still emphasis.
_STARS_BETWEEN_OPERANDS = re.compile(
    r"(?<=[^\W_]|[)\]])\*(?=[^\W_]|[(\[]|[-.]\d)|(?<=[A-Za-z0-9\u0370-\u03ff)\]])\*\*(?=[A-Za-z0-9\u0370-\u03ff(]|[-.]\d)"
)

_BAR = re.compile(r"(?<!\\)\|")
_HIDDEN_BAR = "\ufdd0"  # Unicode sets this aside for a program's own use


def replies_plugin(parser: MarkdownIt) -> None:
    """Make a parser keep those characters, and find formulas. Pass it to `MarkdownIt.use`.

    A formula stands between `$`, `$$`, `\\(` and `\\)`, or `\\[` and `\\]`, and a price is none. It becomes an inline
    token of the type `formula`, for which you supply the drawing. Its `content` is its source with the delimiters,
    `meta["latex"]` the source without them, and `meta["is_display"]` whether it belongs on a line of its own.
    """
    parser.core.ruler.before("block", "hide_bars", _hide_bars)
    parser.core.ruler.after("block", "restore_bars", _restore_bars)
    parser.block.ruler.before("lheading", "formula_block", _formula_block, {"alt": ["paragraph"]})
    parser.inline.ruler.before("escape", "formula", _formula)
    parser.inline.ruler.before("escape", "backslash", _backslash)
    parser.inline.ruler.before("emphasis", "not_emphasis", _not_emphasis)


def _is_formula(match: re.Match[str]) -> bool:
    """Dollars may be money or a program's variables, and escaped brackets may be only brackets."""
    kind = match.lastgroup
    latex = match[kind or 0]
    before, after = match.string[match.start() - 1 : match.start()], match.string[match.end() : match.end() + 1]
    has_sign = bool(_SIGN_OF_MATHS.search(latex))
    if not latex.strip() or (not has_sign and _PROSE.search(latex)):
        return False
    if kind == "single":
        return _is_formula_between_dollars(before, latex, after, has_sign)
    if kind == "brackets":
        stands_alone = before in ("", "\n") and after in ("", "\n")
        return has_sign or stands_alone or latex != latex.strip()
    return has_sign or not latex.rstrip().endswith((",", ":"))


def _is_formula_between_dollars(before: str, latex: str, after: str, has_sign: bool) -> bool:
    """`before` and `after` are the characters outside the dollars."""
    if latex[0].isspace() != latex[-1].isspace():  # as in "$5 and $x"
        return False
    if latex[0].isspace():
        outside_commands = _COMMAND.sub("", latex)
        return not (_PROSE if has_sign else _WORD).search(outside_commands) and not after.isdigit()
    if latex[0] in "\\^_":  # such a one may touch its neighbours, as in H$_2$O and 3$\times$4
        return True
    touches = (before.isascii() and before.isalnum()) or after.isdigit() or (after == latex[0] and after in "{(")
    is_price = "\\" not in latex and _BEGINS_AS_PRICE.match(latex)
    return not (touches or is_price or _ENDS_IN_JOINT.search(latex) or (after.isalpha() and latex[-1] in ",_.="))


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


def _unclosed_opener(line: str) -> tuple[str, str] | None:
    """With its closer."""
    outside_code = _CODE_SPAN.sub("", line)
    if outside_code.rfind("\\[") > outside_code.rfind("\\]"):
        return "\\[", "\\]"
    return ("$$", "$$") if outside_code.count("$$") % 2 else None


def _formula_block(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    """Keep a formula of several lines in one paragraph, where a line such as "- b" or "=" would start another block.

    One that begins its line and is still being written runs to the next blank line.
    """

    def line(number: int) -> str:
        return state.src[state.bMarks[number] + state.tShift[number] : state.eMarks[number]].rstrip()

    def is_outside(number: int) -> bool:
        is_next_item = state.sCount[number] < state.blkIndent and _LIST_ITEM.match(line(number))
        return bool(is_next_item) or line(number).startswith("```") or "\\[" in line(number).replace("\\\\", "")

    if state.is_code_block(first) or (pair := _unclosed_opener(line(first))) is None:
        return False
    opener, closer = pair
    stop = next((n for n in range(first + 1, end) if is_outside(n) or closer in line(n)), end)
    blank = next((n for n in range(first + 1, stop) if not line(n)), stop)
    is_closed = stop < end and not is_outside(stop)
    # Across a blank line, only delimiters that stand alone belong together.
    is_whole = is_closed and (blank == stop or (line(first), line(stop)) == pair)
    if not (is_whole or line(first).startswith(opener)):
        return False
    if silent:
        return True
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
    source, start = state.src, state.pos
    if source[start] != "\\":
        return False
    if path := _REST_OF_WINDOWS_PATH.match(source, start, state.posMax):
        return _keep(state, path[0], silent)
    if _ESCAPE_ON_PURPOSE.match(source, start):
        return False
    pair = source[start : min(start + 2, state.posMax)]
    return _keep(state, pair if pair in ("\\\\", "\\[") else "\\", silent)


def _not_emphasis(state: StateInline, silent: bool) -> bool:
    """Stars between two operands multiply or raise them, and double underscores around a name belong to it."""
    source, start = state.src, state.pos
    if name := _NOT_EMPHASIS.match(source, start, state.posMax):
        return _keep(state, name[0], silent)
    if (stars := _STARS_BETWEEN_OPERANDS.match(source, start)) is None:
        return False
    latest = state.delimiters[-1] if state.delimiters else None
    is_open = latest is not None and latest.marker == ord("*") and latest.open and latest.length == len(stars[0])
    follows_word = source[max(start - 3, 0) : start].isalpha()
    closes = is_open and (follows_word or (stars[0] == "**" and not source[stars.end()].isdigit()))  # "**bold**ly"
    return not closes and _keep(state, stars[0], silent)


def _edges(row: str) -> list[int]:
    """The places of the bars that stand between a row's cells."""
    first, last = len(row) - len(row.lstrip(" >")), len(row.rstrip()) - 1
    return [bar.start() for bar in _BAR.finditer(row) if bar.start() not in (first, last)]


def _fitted(row: str, num_edges: int) -> str:
    """With no more cells than the table has columns. Bars in formulas and code go first, and then the last ones."""

    def hidden(match: re.Match[str]) -> str:
        return match[0].replace("|", _HIDDEN_BAR) if match.re is _CODE_SPAN or _is_formula(match) else match[0]

    if len(_edges(row)) <= num_edges:
        return row
    characters = list(row := _FORMULA.sub(hidden, _CODE_SPAN.sub(hidden, row)))
    for place in _edges(row)[num_edges:]:
        characters[place] = _HIDDEN_BAR
    return "".join(characters)


def _hide_bars(state: StateCore) -> None:
    """A table would take the bars of `$|x|$` for the edges of cells, and drop the cells that are then too many."""
    if "|" not in state.src or _HIDDEN_BAR in state.src:
        return
    lines, num_edges = state.src.split("\n"), None
    for number, line in enumerate(lines):
        if not line.strip():
            num_edges = None
        elif num_edges is not None:
            lines[number] = _fitted(line, num_edges)
        elif number and "|" in line and "-" in line and not line.strip("-:| >"):  # the rule under the headings
            num_edges = len(_edges(line))
            lines[number - 1] = _fitted(lines[number - 1], num_edges)
    state.src = "\n".join(lines)
    state.env["hides_bars"] = True


def _restore_bars(state: StateCore) -> None:
    if state.env.pop("hides_bars", False):
        for token in state.tokens:
            token.content = token.content.replace(_HIDDEN_BAR, "|")
            token.info = token.info.replace(_HIDDEN_BAR, "|")
