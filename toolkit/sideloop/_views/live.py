"""Showing work in a cell as it goes on. A scene says what there is to see, and a `LiveView` keeps that up to date."""

from __future__ import annotations

import logging
import threading
import time
from typing import Any

import traitlets

from sideloop_engine.system.latch import Latch

from .._bridge.threads import Thread, current_shell, start_for_caller
from .._bridge.waiting import wait
from .scene import Scene
from .widget import View

_logger = logging.getLogger("sideloop")
_UPDATE_SECONDS = 0.1
_UPDATES_PER_SECOND = 100  # for all views together; Jupyter drops messages above 1,000 a second
_SAVE_SECONDS = 1.0
_DISMISS_SECONDS = 5
_followed: set[LiveView] = set()
_unfinished: set[LiveView] = set()  # as of the last cell's end


class LiveView(View):
    """It lets go of its scene when there is no more to see or do there, or when its cell runs again."""

    script = "live.js"
    styles = ("tokens.css", "live.css")
    reads_without_script = True

    html = traitlets.Unicode().tag(sync=True)
    tokens = traitlets.Dict().tag(sync=True)

    def __init__(self, scene: Scene) -> None:
        self.scene: Scene | None = scene
        self._closed: Latch[bool] = Latch()
        super().__init__()
        self._drawing = threading.RLock()  # so that an older state is never sent after a newer one
        self._followers: list[Thread] = []
        self._drawn: object = None
        self._caught_up: object = None
        self._saved_at = 0.0
        self._draw()

    def start(self) -> LiveView:
        """Follow the scene from a thread of its own."""
        if self.scene is not None:
            self._followers.append(start_for_caller("view", self.follow))
        return self

    def follow(self) -> None:
        """Draw until the scene is over."""
        if (scene := self.scene) is None:
            return
        sources = [*scene.sources(), self._closed.listeners]

        def is_over() -> bool:
            if getattr(self.comm, "_closed", False):  # as marimo leaves it when the cell runs again
                self.close()
            return self._closed.is_set() or scene.is_over()

        while wait(lambda: is_over() or scene.is_moving(), sources) and not is_over():
            _followed.add(self)
            try:
                wait(is_over, sources, max(_UPDATE_SECONDS, len(_followed) / _UPDATES_PER_SECOND))
            finally:
                _followed.discard(self)
            self.redraw()
        self.redraw()

    def redraw(self) -> None:
        try:
            self._draw()
        except Exception:  # the work goes on
            _logger.debug("A view could not be updated.", exc_info=True)

    def catch_up(self) -> None:
        """At the end of each cell. nbconvert heeds only what the running cell sends, and may stop the kernel next."""
        with self._drawing:
            if self.scene is None or self.scene.is_over():
                _unfinished.discard(self)
            self.redraw()
            if not self._has_page and self.saved != self._caught_up:
                self._caught_up = self.saved
                self._update_outputs()

    def change_scene(self, scene: Scene) -> None:
        """To another of the same work."""
        with self._drawing:
            self.scene, self._saved_at = scene, 0.0
            self.redraw()

    def receive(self, message: Any) -> None:
        if (scene := self.scene) is not None:
            sources = list(map(id, scene.sources()))
            scene.act(message)
            self.redraw()
            if sources != list(map(id, scene.sources())):  # new work, which the earlier thread may not live to see
                self.start()

    def close(self) -> None:
        self.scene = None
        _unfinished.discard(self)
        super().close()
        self._closed.set(True)

    def dismiss(self) -> None:
        """Let go of the work, save what that leaves of it, and close. None of its threads then holds the scene."""
        self._closed.set(True)
        for thread in self._followers:
            thread.join(_DISMISS_SECONDS)
        with self._drawing:
            if self.scene is not None:
                self.scene.let_go()
                self.change_scene(self.scene)
        self.close()

    def _draw(self) -> None:
        with self._drawing:
            if (scene := self.scene) is None:
                return
            is_over = scene.is_over()  # read first, so that what is drawn is at least as new
            if self._drawn == (version := (scene.version(), is_over)):
                return
            self._drawn = version
            with self.hold_sync():
                self.tokens, self.html = scene.tokens(), scene.html(live=True)
                if is_over or not self._has_page or time.monotonic() > self._saved_at + _SAVE_SECONDS:
                    self._saved_at = time.monotonic()
                    self.save(scene.html(live=False), scene.text())
            if is_over and not self.tokens:
                self.scene = None
                self.finish()


def _catch_up(_: object) -> None:
    for view in _unfinished.copy():
        view.catch_up()


def add_to_cell(scene: Scene, subject: object = None) -> LiveView:
    view, events = LiveView(scene), current_shell().events
    view.show()
    if view.scene is not None:
        view.placement.add_running_cell(view.dismiss, subject)
        _unfinished.add(view)
        if _catch_up not in events.callbacks["post_run_cell"]:
            events.register("post_run_cell", _catch_up)
    return view
