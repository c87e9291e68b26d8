"""Finds and judges the checkpoint that a state file names, in this folder or in another."""

from __future__ import annotations

import contextlib
import os
import random
import re
from typing import Callable, NamedTuple, Sequence

from tfckpt_hooks.errors import SettingError
from tfckpt_hooks.formats import names
from tfckpt_hooks.policy.pacing import RateLimit
from tfckpt_hooks.policy.retry import RetryPolicy
from tfckpt_hooks.run import integrity
from tfckpt_hooks.run.checkpoint import Checkpoint, find_checkpoint
from tfckpt_hooks.run.integrity import Verdict
from tfckpt_hooks.runtime.clock import Clock
from tfckpt_hooks.storage.location import open_store, parse_location
from tfckpt_hooks.storage.retrying import Retrier, RetryingStore
from tfckpt_hooks.storage.store import NotFound, Store, StoreError

_ABSOLUTE = re.compile(r"/|[A-Za-z][A-Za-z0-9+.-]*://|[A-Za-z]:[\\/]|\\\\")
_BRIEF_RETRY = RetryPolicy(initial_delay=0.25, max_delay=1, deadline=5, stall_timeout=5)


class Named(NamedTuple):
    """What a state file names."""

    path: str  # As TensorFlow is to restore it.
    is_here: bool
    checkpoint: Checkpoint | None
    verdict: Verdict


class Examiner:
    """Remembers its verdicts on unchanged files, since in a folder each takes reading them all.

    Without `open_folder` it looks nowhere else.
    """

    def __init__(
        self,
        store: Store,
        open_folder: Callable[[str], Store] | None = None,
        depth: int = integrity.CHECKSUMS,
    ) -> None:
        self.store = store
        self._open_folder = open_folder
        self._depth = depth
        self._verdicts: dict[str, tuple[Checkpoint, Verdict]] = {}

    def examine(self, step: Checkpoint) -> Verdict:
        verdict = self.recall(step) or integrity.examine(
            self.store, step, self._depth, read_step=True
        )
        self.remember(step, verdict)
        return verdict

    def remember(self, step: Checkpoint, verdict: Verdict) -> None:
        self._verdicts[step.prefix] = step, verdict

    def recall(self, step: Checkpoint) -> Verdict | None:
        known = self._verdicts.get(step.prefix)
        return known[1] if known and known[0] == step else None

    def path_of(self, latest: str) -> str:
        return latest if _ABSOLUTE.match(latest) else self.store.url(latest)

    def other_folder(self, latest: str) -> str | None:
        """None if the path leads into this one."""
        folder, root = names.split_path(self.path_of(latest))[0], self.store.url("")
        if "://" in root or "://" in folder:
            same = re.sub(r"/(\./)+", "/", folder).rstrip("/") == root.rstrip("/")
        else:
            same = "\0" not in folder and os.path.realpath(folder) == os.path.realpath(root)
        return None if same else folder

    def locate(self, latest: str, known: Sequence[Checkpoint] = ()) -> Named:
        """Runs get copied, so a path to another folder means the files here of that name. But not
        if it leads to other weights, which TensorFlow would load."""
        prefix, folder = names.prefix_of(latest), self.other_folder(latest)
        own = next((step for step in known if step.prefix == prefix), None)
        own = own or find_checkpoint(self.store, prefix)
        verdict = self.examine(own) if own else Verdict([f"{prefix} is not there"])
        here = Named(self.store.url(prefix), True, own, verdict)
        downloaded = own and folder and "://" in folder and "://" not in here.path
        if folder is None or downloaded:
            return here
        there = self._look_into(folder, prefix, self.path_of(latest))
        same = verdict.whole and verdict.index_crc == there.verdict.index_crc
        return here if own and (same or not there.verdict.whole) else there

    def _look_into(self, folder: str, prefix: str, path: str) -> Named:
        absent = Named(path, False, None, Verdict([f"{path} is not there"]))
        unseen = absent._replace(verdict=Verdict([], f"{path} cannot be checked from here"))
        if not folder.startswith("/") and "://" not in folder:  # A drive of Windows.
            return absent
        if self._open_folder is None:
            return unseen
        try:
            with contextlib.closing(self._open_folder(folder)) as store:
                step = find_checkpoint(store, prefix)
                if step is None:
                    return absent
                verdict = integrity.examine(store, step, integrity.SIZES, read_step=True)
                return Named(path, False, step, verdict)
        except NotFound:
            return absent
        except (SettingError, StoreError):  # Workers read with an identity of their own.
            return unseen


def folder_opener(clock: Clock, user_project: str | None) -> Callable[[str], Store]:
    def open_folder(folder: str) -> Store:
        store = open_store(parse_location(folder), _BRIEF_RETRY, RateLimit(), clock, user_project)
        return RetryingStore(store, Retrier(_BRIEF_RETRY, clock, random.Random()))

    return open_folder
