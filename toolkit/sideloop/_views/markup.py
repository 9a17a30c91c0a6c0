"""Results as HTML. Whatever a model or a user wrote stays text: no tags, no scripts and no fetched images."""

from __future__ import annotations

import base64
import functools
import math
from html import escape
from typing import TYPE_CHECKING, Any

from sideloop_engine.outputs import Logprob, RequestOutput
from sideloop_engine.text.messages import text_of
from sideloop_engine.vision.picture import Picture

if TYPE_CHECKING:
    from markdown_it import MarkdownIt

_FAINT = "opacity:.65;font-size:.85em"
_MOST_HIGHLIGHTED = 20_000  # characters


@functools.cache
def markdown_parser() -> MarkdownIt:
    """Without the image rule an image is a link, and the library refuses links such as `javascript:`."""
    from markdown_it import MarkdownIt

    return MarkdownIt("js-default", {"html": False, "breaks": True}).disable("image")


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
    thinking = (
        f'<details{"" if text else " open"}><summary style="{_FAINT}">Thinking</summary>'
        f'<div style="opacity:.75">{render(reasoning)}</div></details>'
    )
    return _without_maths((thinking if reasoning else "") + render(text))


def messages_html(messages: list[dict[str, Any]]) -> str:
    return "".join(
        faint(message["role"])
        + pictures_html(message["content"])
        + reply_html(text_of(message["content"]))
        + "".join(plain_html(str(call.get("function", call))) for call in message.get("tool_calls") or ())
        for message in messages
    )


def output_html(output: RequestOutput) -> str:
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
        if completion.logprobs:
            parts += [faint("Tokens by probability. Hover for the alternatives.")]
            parts += [_tokens_html(completion.token_ids, completion.logprobs)]
    return "".join(parts) + faint(output.summary())


def _tokens_html(token_ids: list[int], logprobs: list[dict[int, Logprob]]) -> str:
    spans = []
    for token, step in zip(token_ids, logprobs, strict=True):
        ranked = sorted(step.values(), key=lambda entry: -entry.logprob)[:20]
        hover = "\n".join(f"{math.exp(entry.logprob):.1%}  {entry.decoded_token!r}" for entry in ranked)
        # From orange to blue, which colour-blind readers can tell apart, and translucent to suit any theme.
        sure = math.exp(step[token].logprob)
        colour = f"rgba(60,140,255,{sure - 0.5:.2f})" if sure > 0.5 else f"rgba(255,120,0,{1.3 * (0.5 - sure):.2f})"
        text = escape(step[token].decoded_token or "")
        spans.append(f'<span title="{escape(hover)}" style="background:{colour};border-radius:3px">{text}</span>')
    return _without_maths(f'<div style="white-space:pre-wrap;line-height:1.7">{"".join(spans)}</div>')


RequestOutput._repr_html_ = output_html  # type: ignore[attr-defined]  # the engine knows no HTML
