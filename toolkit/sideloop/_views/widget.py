"""The base of every interactive view in a notebook."""

from __future__ import annotations

import contextvars
import functools
import logging
import sys
import threading
import uuid
from collections import deque
from collections.abc import Callable
from typing import Any, ClassVar

import anywidget
import traitlets
from IPython import display as ipython_display

from sideloop_engine.errors import SideloopError

from . import early_messages
from .assets import link, read
from .cells import Placement

_logger = logging.getLogger("sideloop")
_publish: Any = ipython_display.display
WIDGET_MIME = "application/vnd.jupyter.widget-view+json"
_FINISHED_KEPT = 50
_finished: deque[View] = deque()  # a page that was closed at the time gets their final state when it opens again


class View(anywidget.AnyWidget):
    """A widget whose clicks get past a running cell, that outlives a page reload, and that is saved as plain HTML.

    A subclass supplies:

    - `script`, a module in `web/`, which may import others there with `from "./name.js"`. It exports
      `mount({model, el, kernel, press})`, which builds the view in `el`. It may return `{close, draft}`: a function
      that cleans up, and one that gives the user's unsent text. `model` has anywidget's `get` and `on`.
      `await kernel.send(message)` gives what `receive` returned, or throws what it raised. `press(button, work)`
      shows on the button that it is waiting for `work()`.
    - `styles`, files in `web/`.
    - Its state, as traits tagged `sync=True`, which only Python sets. Any thread may set them.
    - `receive(message)`. Messages come one at a time and in order, on any thread, even while a cell runs.
    - Its static form, by calling `save(html, text)`. It gets no style sheet, so its styles are inline.

    As a cell's last expression, or after `show()`, it has all three properties. Inside another widget it is an
    ordinary child, and the notebook saves that other widget. So a container that holds only a view should pass on
    its display: `def _ipython_display_(self): self._view.show()`.
    """

    script: ClassVar[str]
    styles: ClassVar[tuple[str, ...]] = ()
    reads_without_script: ClassVar[bool] = False
    """If so, it starts as its static form, which is kept up to date until a page says that it runs the script."""

    _esm = traitlets.Unicode().tag(sync=True)
    _css = traitlets.Unicode().tag(sync=True)
    view_id = traitlets.Unicode().tag(sync=True)
    saved = traitlets.Dict(default_value={"text/html": ""}).tag(sync=True)  # a MIME bundle
    cell_ids = traitlets.List(traitlets.Unicode()).tag(sync=True)  # of the cells whose code displayed it
    copy_note = traitlets.Unicode().tag(sync=True)
    """With this HTML, a duplicate of its cell shows that note and the static form. Without, the same live view."""
    finished = traitlets.Bool(False).tag(sync=True)

    def __init__(self, **state: Any) -> None:
        entry = f'import {{ mount }} from "./{self.script}"; import {{ widget }} from "./widget.js";'
        view_id = uuid.uuid4().hex
        self._sending = threading.RLock()
        super().__init__(
            model_id=view_id,
            view_id=view_id,
            _esm=link(entry + "export default () => widget(mount);"),
            _css="\n".join(map(read, ("widget.css", *self.styles))),
            **state,
        )
        self._context = contextvars.copy_context()  # which names the cell
        self._is_shown = self._has_page = False
        self._needs_widget_output = not self.reads_without_script or "google.colab" in sys.modules
        self.placement = Placement(functools.partial(setattr, self, "cell_ids"))
        self._static_form: tuple[str, str] | None = None
        self._revision = 0  # by which a page knows never to write an older form over a newer one
        self.save("", "")
        self.on_msg(lambda _, content, buffers: self._answer(content))
        early_messages.listen(self.view_id, self._answer)

    def receive(self, message: Any) -> Any:
        """Act on what the script sent. The result must suit JSON."""
        raise NotImplementedError

    def save(self, html: str, text: str) -> None:
        """Set what the notebook's file holds, and what shows where there is no kernel."""
        if (html, text) != self._static_form:
            self._static_form = html, text
            self._revision += 1
            outer_tag = f'<div class="sideloop-saved-{self.view_id}" data-revision="{self._revision}">'
            self.saved = {"text/html": f"{outer_tag}{html}</div>", "text/plain": text}
            # A page keeps its own output up to date. Colab's may be there unannounced, since its greeting waits behind
            # the running cell, and each update of the output would have it build the widget again.
            expects_page = self.reads_without_script and self._needs_widget_output
            if not self._has_page and not expects_page:
                self._update_outputs()

    def show(self) -> None:
        """Add it to the running cell's output."""
        self._is_shown = True
        self._output(update=False)
        self._close_in_time()

    def finish(self) -> None:
        """Leave only the static form, for good."""
        self.finished = True
        self._update_outputs()
        self._close_in_time()

    def close(self) -> None:
        if self.comm is not None:
            early_messages.forget(self.view_id)
            super().close()
            self.layout.close()

    def send_state(self, key: Any = None) -> None:
        with self._sending:  # so that what one thread has read is not sent after another's newer value
            super().send_state(key)

    def _ipython_display_(self) -> None:
        self.show()

    def _close_in_time(self) -> None:
        if self.finished and self._is_shown:  # elsewhere, as in marimo, closing would take it off the page
            _finished.append(self)
            if len(_finished) > _FINISHED_KEPT:
                _finished.popleft().close()

    def _output(self, *, update: bool) -> None:
        bundle: dict[str, Any] = dict(self.saved)
        if self._needs_widget_output and not self.finished:
            bundle[WIDGET_MIME] = {"version_major": 2, "version_minor": 0, "model_id": self.view_id}
        metadata = self._repr_mimebundle_()[1] if self.comm else {}  # type: ignore[index]  # Colab's needs
        _publish(bundle, raw=True, metadata=metadata, display_id=self.view_id, update=update)

    def _update_outputs(self) -> None:
        if self._is_shown:
            self._output(update=True)

    def _greet(self, *, edits_outputs: bool) -> None:
        self._has_page = True
        self.send_state([key for key in self.keys if not key.startswith("_")])  # a page that started late missed some
        if not edits_outputs and not self._needs_widget_output:
            self._needs_widget_output = True
            self._update_outputs()

    def _answer(self, content: Any) -> None:
        act: Callable[[], Any]
        if "editsOutputs" in content:
            act = functools.partial(self._greet, edits_outputs=content["editsOutputs"])
        elif "cells" in content:
            act = functools.partial(self.placement.report, content["cells"])
        else:
            act = functools.partial(self.receive, content["message"])
        try:
            reply = {"result": self._context.copy().run(act)}
        except Exception as error:
            if not isinstance(error, SideloopError):
                _logger.exception("A view could not act on a message.")
            reply = {"error": str(error) or type(error).__name__}
        if "ticket" in content:
            self.send({"ticket": content["ticket"], **reply})
