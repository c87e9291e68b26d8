"""The listener's settings, checked and in plain units."""

from __future__ import annotations

from typing import NamedTuple

from tfckpt_hooks.publish.settings import WriterSettings


class Options(NamedTuple):
    route: str
    snapshot: bool
    shutdown_grace: float
    save_graph: bool
    after_save: str
    max_loop_time: float | None
    writer: WriterSettings
