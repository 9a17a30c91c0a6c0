"""Replies side by side, each with its tokens if it has logprobs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from sideloop_engine.outputs import Logprob, RequestOutput
from sideloop_engine.system.latch import Listeners

from .._bridge.stream import MailboxStream, mailbox_of
from . import markup
from .growing import GrowingMarkdown
from .scene import UNFINISHED, Scene, stop_button
from .showing import display, in_kernel
from .tokens import pieces

Branch = Callable[[Sequence[int]], MailboxStream]  # starts the same request again, with a reply that begins so
FindBranch = Callable[[RequestOutput], Branch | None]


@dataclasses.dataclass(frozen=True)
class _Column:
    source: MailboxStream | RequestOutput
    earlier_steps: Sequence[dict[int, Logprob]] = ()  # the logprobs of the tokens before the choice
    growing: tuple[GrowingMarkdown, ...] = dataclasses.field(
        default_factory=lambda: tuple(GrowingMarkdown(markup.markdown_parser().render) for _ in ("text", "reasoning"))
    )

    def is_over(self) -> bool:
        return isinstance(self.source, RequestOutput) or mailbox_of(self.source).ending.is_set()

    def error(self) -> Exception | None:
        return None if isinstance(self.source, RequestOutput) else mailbox_of(self.source).error()

    def output(self) -> RequestOutput:
        if isinstance(self.source, RequestOutput):
            return self.source
        output = self.source.snapshot()
        if steps := output.logprobs:
            steps[: len(self.earlier_steps)] = self.earlier_steps[: len(steps)]
        return output

    def version(self) -> object:
        if isinstance(self.source, RequestOutput):
            return None
        completions, ended = mailbox_of(self.source).view()
        num_tokens = sum(completion.num_tokens for completion in completions)
        return self.source.request_id, num_tokens, ended, self._prompt_progress()

    def _prompt_progress(self) -> str:
        progress = None if isinstance(self.source, RequestOutput) else self.source.prompt_progress
        return str(progress) if progress and progress.is_long else ""

    def html(self, key: str, *, live: bool) -> str:
        is_over, output = self.is_over(), self.output()
        if not is_over:
            text, reasoning = map("".join, map(GrowingMarkdown.parts, self.growing, (output.text, output.reasoning)))
            ending = markup.faint(self._prompt_progress() or output.summary()) + ("" if live else UNFINISHED)
            return markup.rendered_reply_html(text, reasoning) + ending
        if error := self.error():
            ending = markup.faint("Stopped before its end.") if output.token_ids else ""
            return markup.reply_html(output.text, output.reasoning) + ending + markup.error_html(error)
        return markup.output_html(output, tokens_key=key if live else None)


class StreamScene(Scene):
    """It holds its streams, which would be cancelled if nobody did. A lone reply has the label ""."""

    def __init__(self, sources: Mapping[str, MailboxStream | RequestOutput], find_branch: FindBranch) -> None:
        self._labels, self._find_branch = list(sources), find_branch
        self._columns = [_Column(source) for source in sources.values()]
        self._branches: dict[int, Branch | None] = {}  # by column, from when it first ends

    def html(self, *, live: bool) -> str:
        # The button goes above the text, where it stays still.
        controls = f"<div>{'' if self.is_over() else stop_button()}</div>" if live else ""
        replies = [column.html(str(number), live=live) for number, column in enumerate(self._columns)]
        if self._labels == [""]:
            return controls + replies[0]
        cells = "".join(
            f'<div style="flex:1 1 14em;min-width:0"><b>{markup.plain_html(label)}</b>{reply}</div>'
            for label, reply in zip(self._labels, replies, strict=True)
        )
        return f'{controls}<div style="display:flex;flex-wrap:wrap;gap:2em">{cells}</div>'

    def text(self) -> str:
        texts = zip(self._labels, (column.source.text for column in self._columns), strict=True)
        return "\n\n".join(f"{label}:\n{text}" if label else text for label, text in texts)

    def version(self) -> object:
        return [column.version() for column in self._columns]

    def is_over(self) -> bool:
        return all(column.is_over() for column in self._columns)

    def sources(self) -> list[Listeners]:
        return [mailbox_of(stream).ending.listeners for stream in self._streams()]

    def tokens(self) -> dict[str, Any]:
        found = {}
        for number, column in enumerate(self._columns):
            if column.is_over() and not column.error() and (output := column.output()).logprobs:
                can_choose = bool(self._branches.setdefault(number, self._find_branch(output)))
                for index, completion in enumerate(output.outputs):
                    shown = pieces(completion.token_ids, completion.logprobs or ())
                    found[f"{number}.{index}"] = {"pieces": shown, "canChoose": can_choose}
        return found

    def act(self, message: Any) -> None:
        if "stop" in message:
            self.cancel()
            return
        number, index = map(int, message["tokens"].split("."))
        completion, place = self._columns[number].output().outputs[index], message["place"]
        if branch := self._branches[number]:
            stream = branch([*completion.token_ids[:place], message["choice"]])
            self._columns[number] = _Column(stream, (completion.logprobs or [])[:place])

    def let_go(self) -> None:
        for number, column in enumerate(self._columns):
            if not column.is_over():
                stream: Any = column.source
                self._columns[number] = dataclasses.replace(column, source=stream._for_history_())

    def cancel(self) -> None:
        for stream in self._streams():
            stream.cancel()

    def show(self) -> None:
        """From the calling thread, until the streams end. An interrupt cancels them."""
        if not in_kernel():
            self._print()
            return
        from .live import add_to_cell

        view = add_to_cell(self)
        try:
            view.follow()
        except BaseException:
            self.cancel()
            view.redraw()
            raise

    def display(self, subject: object) -> None:
        if in_kernel():
            display(self, subject)
        else:
            self._print()

    def _streams(self) -> list[MailboxStream]:
        return [column.source for column in self._columns if isinstance(column.source, MailboxStream)]

    def _print(self) -> None:
        for label, stream in zip(self._labels, self._streams(), strict=True):
            if label:
                print(f"{label}:")
            printed = 0
            for text in stream.texts():
                print(text[printed:], end="", flush=True)
                printed = len(text)
            print()
