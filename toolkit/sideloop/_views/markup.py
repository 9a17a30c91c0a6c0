"""Results as HTML. Whatever a model or a user wrote stays text: no tags, no scripts and no fetched images."""

from __future__ import annotations

import base64
import functools
from collections.abc import Iterable, Sequence
from html import escape
from typing import TYPE_CHECKING, Any

from sideloop_engine.outputs import Logprob, RequestOutput
from sideloop_engine.text.messages import text_of
from sideloop_engine.vision.picture import Picture

from ..markdown import replies_plugin
from .tokens import pieces

if TYPE_CHECKING:
    from markdown_it import MarkdownIt
    from markdown_it.rules_core import StateCore
    from markdown_it.token import Token

_FAINT = "opacity:.65;font-size:.85em"
_MOST_HIGHLIGHTED = 20_000  # characters
_CELL_CHARACTERS = 160


def _new_parser() -> MarkdownIt:
    """Without the image rule an image is a link, and the library refuses links such as `javascript:`."""
    from markdown_it import MarkdownIt

    return MarkdownIt("js-default", {"html": False, "breaks": True}).disable("image")


@functools.cache
def standard_parser() -> MarkdownIt:
    """It reads Markdown as other programs' renderers do."""
    return _new_parser()


@functools.cache
def markdown_parser() -> MarkdownIt:
    """For replies. It typesets their formulas, and loses none of their characters."""
    from .formulas import formula_html

    def formula(_: Any, tokens: Sequence[Token], index: int, *__: Any) -> str:
        return formula_html(tokens[index].content, **tokens[index].meta)

    def line_break(_: Any, tokens: Sequence[Token], index: int, *__: Any) -> str:
        is_needless = any(token.meta.get("is_display") for token in tokens[max(index - 1, 0) : index + 2])
        return "\n" if is_needless else "<br>\n"

    def definition(_: Any, tokens: Sequence[Token], index: int, *__: Any) -> str:
        """Of a link. Markdown would hide it, though a model may mean a list of sources or of terms."""
        return "<p>{}</p>\n".format(escape("[{label}]: {url} {title}".format_map(tokens[index].meta).rstrip()))

    parser = _new_parser().use(replies_plugin)
    parser.core.ruler.push("direction", _follow_texts_direction)
    parser.options["inline_definitions"] = True
    for kind, rule in {"formula": formula, "softbreak": line_break, "definition": definition}.items():
        parser.add_render_rule(kind, rule)
    return parser


def _follow_texts_direction(state: StateCore) -> None:
    """So that in Arabic or Hebrew, a list's numbers and a table's first column are on the right."""
    for token in state.tokens:
        if token.level == 0 and token.nesting == 1 and token.tag in ("ul", "ol", "blockquote", "table"):
            token.attrSet("dir", "auto")


def _highlighted(code: str, language: str, _: str) -> str:
    """Empty, for the renderer to escape it, if the language is unknown or the code is long."""
    import pygments.formatters
    import pygments.lexers
    import pygments.util

    if not language or len(code) > _MOST_HIGHLIGHTED:
        return ""
    try:
        lexer = pygments.lexers.get_lexer_by_name(language, stripnl=False)
    except pygments.util.ClassNotFound:
        return ""
    return pygments.highlight(code, lexer, pygments.formatters.HtmlFormatter(nowrap=True, classprefix="sl-"))


def markdown_html(text: str) -> str:
    """With the code's parts in classes, for a chat's style sheet to colour."""
    parser = markdown_parser()
    options: Any = type(parser.options)({**parser.options, "highlight": _highlighted})  # type: ignore[typeddict-item]
    return str(parser.renderer.render(parser.parse(text), options, {}))


def _without_maths(content: str) -> str:
    return f'<div class="tex2jax_ignore mathjax_ignore" style="overflow-wrap:anywhere">{content}</div>'


def faint(text: str) -> str:
    return _without_maths(f'<span style="{_FAINT}">{escape(text)}</span>')


def plain_html(text: str) -> str:
    return _without_maths(f'<span style="white-space:pre-wrap">{escape(text)}</span>')


def pictures_html(content: Any) -> str:
    """Thumbnails of a message's images, which are in the page itself."""
    images = [part.get("image") for part in content] if isinstance(content, list) else []
    return "".join(
        f'<img src="data:image/jpeg;base64,{base64.b64encode(image._repr_jpeg_()).decode()}" alt="An image" '
        'style="max-height:10em;margin:.3em .3em .2em 0;border-radius:.4em">'
        for image in images
        if isinstance(image, Picture)
    )


def reply_html(text: str, reasoning: str = "") -> str:
    render = markdown_parser().render
    return rendered_reply_html(render(text), render(reasoning))


def rendered_reply_html(text: str, reasoning: str) -> str:
    thinking = (
        f'<details{"" if text else " open"}><summary style="{_FAINT}">Thinking</summary>'
        f'<div style="opacity:.75">{reasoning}</div></details>'
    )
    return _without_maths((thinking if reasoning else "") + text)


def messages_html(messages: list[dict[str, Any]]) -> str:
    return "".join(
        faint(message["role"])
        + pictures_html(message["content"])
        + (reply_html if message["role"] == "assistant" else plain_html)(text_of(message["content"]))
        + "".join(plain_html(str(call.get("function", call))) for call in message.get("tool_calls") or ())
        for message in messages
    )


def error_html(error: Exception) -> str:
    return plain_html(f"{type(error).__name__}: {error}")


def shortened(text: str) -> str:
    return text if len(text) <= _CELL_CHARACTERS else text[: _CELL_CHARACTERS - 1] + "…"


def cells(texts: Iterable[str]) -> list[str]:
    return [escape(shortened(text)) for text in texts]


def table_html(headings: Sequence[str], rows: Sequence[Sequence[str]], num_unbroken: int) -> str:
    """The cells are HTML already, and those of the first columns stay on one line. Without rows there is no table."""

    def line(tag: str, row: Sequence[str]) -> str:
        rules = ["white-space:nowrap" if number < num_unbroken else "" for number in range(len(row))]
        opened = [f'<{tag} style="text-align:left;max-width:none;padding:.35em .6em;{rule}">' for rule in rules]
        return "<tr>" + "".join(f"{start}{cell}</{tag}>" for start, cell in zip(opened, row, strict=True)) + "</tr>"

    head = f"<thead>{line('th', headings)}</thead>" if headings else ""
    body = "".join(line("td", row) for row in rows)
    return _without_maths(f'<table style="margin:.4em 0">{head}<tbody>{body}</tbody></table>') if rows else ""


def output_html(output: RequestOutput, tokens_key: str | None = None) -> str:
    """With a key, each completion's tokens are left to a script, which finds their place by `data-tokens`."""
    parts = []
    for completion in output.outputs:
        if len(output.outputs) > 1:
            parts.append(faint(f"Completion {completion.index}"))
        parts.append(
            plain_html(completion.text) if completion.json_type else reply_html(completion.text, completion.reasoning)
        )
        parts += [
            faint("Calls a tool") + plain_html(f"{call.name}({call.arguments})") for call in completion.tool_calls
        ]
        if completion.logprobs and tokens_key is not None:
            parts += [faint("Tokens by probability. Click one for the alternatives.")]
            parts += [_without_maths(f'<div data-tokens="{tokens_key}.{completion.index}"></div>')]
        elif completion.logprobs:
            parts += [faint("Tokens by probability. Hover for the alternatives.")]
            parts += [_tokens_html(completion.token_ids, completion.logprobs)]
    return "".join(parts) + faint(output.summary())


def _tokens_html(token_ids: list[int], logprobs: list[dict[int, Logprob]]) -> str:
    spans = []
    for piece in pieces(token_ids, logprobs):
        hover = "\n".join(f"{entry['p']:.1%}  {entry['text']!r}" for entry in piece["alternatives"])
        sure, text = piece["p"], escape(piece["text"])  # the colours are those of tokens.js
        colour = f"60,140,255,{0.6 * (sure - 0.5):.2f}" if sure > 0.5 else f"255,120,0,{1.1 * (0.5 - sure):.2f}"
        spans.append(f'<span title="{escape(hover)}" style="background:rgba({colour});border-radius:3px">{text}</span>')
    return _without_maths(f'<div style="white-space:pre-wrap;line-height:1.7">{"".join(spans)}</div>')


RequestOutput._repr_html_ = output_html  # type: ignore[attr-defined]  # the engine knows no HTML
