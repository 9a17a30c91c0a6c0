"""A model on the Hub: which snapshot serves, and when the Hub has to be asked."""

from __future__ import annotations

from collections.abc import Callable

from ..errors import LoadError
from .filenames import WEIGHTS, filenames_in, parts_of, small_files
from .snapshot import Listing, Snapshot

Choose = Callable[[list[str]], str | None]

_LANDMARKS = ("config.json", "tokenizer_config.json", "adapter_config.json")


class Repository:
    def __init__(
        self, name: str, revision: str | None, check_cancelled: Callable[[], None], before_download: Callable[[], None]
    ) -> None:
        self._name, self._revision = name, revision
        self._check_cancelled, self._before_download = check_cancelled, before_download
        self.snapshot = Snapshot.of(name, revision or "main")
        self.chosen: str | None = None
        self.listing: Listing | None = None
        self.is_offline = False
        self._has_answered = self._has_recorded = False
        self._is_newest = False  # the Hub has just named this snapshot for the revision

    def open_from_disk(self, with_code: bool, choose: Choose | None, is_named: Callable[[str], bool]) -> bool:
        """False unless it is certain that the snapshot is what was asked for."""
        if not self.snapshot.exists():
            return False
        snapshot, listing = self.snapshot, self.snapshot.listing()
        names = sorted(filenames_in(snapshot.folder) if listing is None else listing)
        try:
            chosen = choose(names) if choose else None
        except LoadError:
            return False
        if chosen:
            is_whole = (listing is not None or is_named(chosen)) and snapshot.has(*parts_of(chosen))
        elif listing is None:
            is_whole = snapshot.is_evidently_whole(with_code, needs_weights=choose is not None)
        else:
            wanted = small_files(names, with_code)
            # A tokenizer needs no weights. But if other weights than the wanted are here, they serve when offline.
            has_some = any(map(snapshot.has, filter(WEIGHTS.fullmatch, names)))
            # A model without any asks again, or a commit that failed to load would stay in use.
            has_enough = snapshot.has_all_weights(names) if has_some else choose is None
            is_whole = bool(wanted) and snapshot.has(*wanted) and has_enough
        if is_whole:
            self.chosen, self.listing = chosen, listing
        return is_whole

    def open_from_hub(self, with_code: bool, choose: Choose, may_fall_back: bool) -> None:
        from . import hub

        with hub.explaining_errors(self._name, self._revision):
            try:
                commit, self.listing = hub.list_files(self._name, self._revision, self._check_cancelled)
            except Exception as error:
                if may_fall_back and self.snapshot.exists() and self._fall_back(choose, error):
                    return
                raise
        self.snapshot = Snapshot(self.snapshot.repository, commit)
        self._has_answered = self._is_newest = True
        self.chosen = choose(list(self.listing))
        if self.chosen:
            return
        if not (wanted := small_files(self.listing, with_code)):
            raise LoadError(f"{self._name!r} has no config.json, so it is not a model in the transformers format.")
        for filename in wanted:
            self._download(filename, quiet=True)
        self._remember(wanted[0])

    def _fall_back(self, choose: Choose, error: Exception) -> bool:
        """Make do with the cache, and let each file's reader say if it is missing."""
        snapshots = [self.snapshot, *([] if self._revision else self.snapshot.newest_first())]
        holders = {
            name: snapshot
            for snapshot in reversed(snapshots)
            for name in filenames_in(snapshot.folder)
            if snapshot.has(*parts_of(name))
        }
        try:
            self.chosen = choose(sorted(holders))
        except LoadError as refusal:
            raise LoadError(f"{refusal} That is in the cache, since the Hub is out of reach: {error}") from error
        self.snapshot, self.is_offline = holders.get(self.chosen or "", self.snapshot), True
        return bool(self.chosen) or any(map(self.snapshot.has, _LANDMARKS))

    def fetch(self, filename: str) -> None:
        if not self.is_offline and not self.snapshot.has(filename) and filename in self._listed():
            self._ask_for_listing()  # it fails at once without a network, where a download would retry for long
            self._download(filename, quiet=False)
        if self._has_answered and self.snapshot.has(filename):
            self._remember(filename)

    def size_of(self, filename: str) -> int | None:
        return None if self.is_offline else self._listed().get(filename)

    def _listed(self) -> Listing:
        if self.listing is None:
            self._ask_for_listing()
        return self.listing or {}

    def _ask_for_listing(self) -> None:
        from . import hub

        if not self._has_answered:
            with hub.explaining_errors(self._name, self.snapshot.commit):
                _, self.listing = hub.list_files(self._name, self.snapshot.commit, self._check_cancelled)
            self._has_answered = True

    def _download(self, filename: str, *, quiet: bool) -> None:
        from . import hub

        if not self.snapshot.has(filename):
            self._before_download()
            with hub.explaining_errors(self._name, self.snapshot.commit):
                hub.download(self._name, self.snapshot, filename, self._check_cancelled, quiet=quiet)

    def _remember(self, present: str) -> None:
        """Leave in the cache what lets a later load do without the Hub."""
        from . import hub

        if not self._has_recorded and self.snapshot.listing() is None:
            hub.record_listing(self._name, self.snapshot.commit, present, self._check_cancelled)
        self._has_recorded = True
        # Files are fetched by commit, so the revision stays with its earlier weights until these have all arrived.
        earlier = Snapshot.of(self._name, revision := self._revision or "main")
        is_newer = self._is_newest and earlier != self.snapshot
        if is_newer and (self.snapshot.has_all_weights(self._listed(), self.chosen) or not earlier.has_any_weights()):
            self.snapshot.become(revision)
