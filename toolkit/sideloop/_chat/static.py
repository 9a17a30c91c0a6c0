"""A chat as plain HTML and text, for a notebook that has no kernel."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape

from .._views import markup
from .._views.scene import UNFINISHED
from .records import Call, File, Round, Turn

_NO_MATHS = "tex2jax_ignore mathjax_ignore"
_OWN = "margin:.5em 0 .5em auto;width:fit-content;max-width:80%;padding:.3em .8em;border-radius:.8em"


def chat_html(turns: Sequence[Turn]) -> str:
    return f'<div style="max-width:56em">{"".join(map(_turn, turns)) or markup.faint("An empty chat")}</div>'


def chat_text(turns: Sequence[Turn]) -> str:
    return "\n\n".join(
        "\n\n".join([f"> {turn['text']}", *(written["text"] for written in turn["reply"]["rounds"])]) for turn in turns
    )


def _turn(turn: Turn) -> str:
    reply, asked = turn["reply"], "".join(map(_file, turn["files"])) + markup.plain_html(turn["text"])
    lines = [reply.get("error"), reply.get("note"), reply.get("figures")]
    own = f'<div style="{_OWN};background:rgba(60,140,255,.18)">{asked}</div>' * bool(turn["text"] or turn["files"])
    if reply["done"] and not any(lines) and not any(written["text"] or written["calls"] for written in reply["rounds"]):
        lines = ["Stopped before it was answered."]
    ending = "".join(markup.faint(line) for line in lines if line) + ("" if reply["done"] else UNFINISHED)
    return own + "".join(map(_round, reply["rounds"])) + ending


def _file(file: File) -> str:
    if "thumbnail" in file:
        return _picture(file["thumbnail"])
    pages = "".join(_picture(page["thumbnail"]) for page in file.get("pages", ()))
    note = markup.faint(file["note"]) if "note" in file else ""
    return _folded(file["name"], markup.plain_html(file["text"]) + pages) + note


def _picture(thumbnail: str) -> str:
    return f'<img src="{thumbnail}" alt="A picture" style="max-height:10em;border-radius:.4em">'


def _round(written: Round) -> str:
    thinking = _folded("Thinking", "".join(written.get("reasoning_html", ()))) * bool(written["reasoning"])
    calls = "".join(map(_call, written["calls"]))
    return f'<div class="{_NO_MATHS}">{thinking}{"".join(written.get("html", ()))}</div>{calls}'


def _call(call: Call) -> str:
    return _folded(call["name"], markup.plain_html(call["arguments"]) + markup.plain_html(call["result"] or ""))


def _folded(title: str, content: str) -> str:
    return f'<details><summary class="{_NO_MATHS}">{escape(title)}</summary>{content}</details>'
