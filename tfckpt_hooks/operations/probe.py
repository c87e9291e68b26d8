"""The doctor's trial of what a save does to a run, on scratch objects."""

from __future__ import annotations

import contextlib
import functools
import os
from pathlib import Path
from typing import Iterator

from tfckpt_hooks.errors import StoreError
from tfckpt_hooks.formats import names
from tfckpt_hooks.operations.machine import FAILED, OK
from tfckpt_hooks.operations.results import Check
from tfckpt_hooks.policy.units import MIB, format_seconds, format_size
from tfckpt_hooks.run.ownership import new_id
from tfckpt_hooks.storage.connection import Connection
from tfckpt_hooks.storage.store import ABSENT, Body

_FIRST_BYTES = MIB // 2
_STREAMS, _STREAM_BYTES = 8, 4 * MIB
_SLOW_SECONDS = 1.0  # If the first write takes longer, the larger trial would take too long.
_SETTLE_LIMIT = 5.0


def check_writing(connection: Connection, step_size: int) -> list[Check]:
    store, clock = connection.store, connection.clock
    scratch = f"{names.TEMP}doctor-{new_id(connection.rng)}/"
    checks, trying = [], "delete"
    with _leaving_no_folders(connection):
        try:
            # First, so that nothing is written that could not be removed.
            store.delete(f"{scratch}absent", if_generation=1)
            checks.append(Check(trying, OK, "allowed"))
            trying, started = "write", clock.monotonic()
            first = store.write(f"{scratch}first", Body.of_bytes(os.urandom(_FIRST_BYTES)), ABSENT)
            seconds = clock.monotonic() - started
            checks.append(Check(trying, OK, "allowed"))
            trying = "compose"
            copy = store.compose(f"{scratch}copy", [first], ABSENT)
            checks.append(Check(trying, OK, "allowed"))
            trying = "read"
            store.read_all(copy)
            checks.append(Check(trying, OK, "allowed"))
            trying = "speed"
            slow = seconds > _SLOW_SECONDS
            speed = _FIRST_BYTES / seconds if slow else _measure_speed(connection, scratch)
            checks.append(Check(trying, OK, _describe_speed(speed, step_size)))
        except StoreError as error:
            checks.append(Check(trying, FAILED, str(error)))
        finally:
            if trying != "delete":
                checks += _clean_up(connection, scratch)
    return checks


def _measure_speed(connection: Connection, scratch: str) -> float:
    body = Body.of_bytes(os.urandom(_STREAM_BYTES))
    started = connection.clock.monotonic()
    connection.pool.run_all(
        functools.partial(connection.store.write, f"{scratch}{stream}", body, ABSENT)
        for stream in range(_STREAMS)
    )
    return _STREAMS * _STREAM_BYTES / (connection.clock.monotonic() - started)


def _describe_speed(speed: float, step_size: int) -> str:
    detail = f"{format_size(speed)}/s up, in a short trial"
    if step_size:
        detail += f"; about {format_seconds(step_size / speed)} for a checkpoint"
    return detail


def _clean_up(connection: Connection, scratch: str) -> list[Check]:
    connection.pool.wait_until_idle(_SETTLE_LIMIT)  # After Ctrl-C, writes may still be under way.
    try:
        for info in list(connection.store.list(scratch)):
            connection.store.delete(info.name, info.generation)
        connection.store.remove_empty_folders(names.TEMP)
    except StoreError as error:
        return [Check("clean-up", FAILED, f"{error}. `tfckpt gc` removes {scratch} later.")]
    return []


@contextlib.contextmanager
def _leaving_no_folders(connection: Connection) -> Iterator[None]:
    """A store in a folder makes that folder, and its own lock, at its first change."""
    if connection.location.bucket:
        yield
        return
    ours = Path(connection.location.path, names.OURS)
    temp = Path(connection.location.path, names.TEMP)
    created = [path for path in (temp, *temp.parents) if not os.path.lexists(path)]
    try:
        yield
    finally:
        with contextlib.suppress(OSError):  # Stops at a folder that someone else has begun to use.
            for folder in filter(os.path.isdir, created):
                if folder == ours and os.listdir(ours) == ["lock"]:
                    (ours / "lock").unlink()
                folder.rmdir()
