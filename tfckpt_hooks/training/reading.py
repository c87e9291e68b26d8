"""Finds the latest checkpoint for `evaluate`, `predict` and export.

TensorFlow takes a state file that it cannot read for none, and answers from fresh weights.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
from typing import Any, Callable

from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.events import EventLog, make_visible
from tfckpt_hooks.formats import names
from tfckpt_hooks.policy.retry import retry_at_once
from tfckpt_hooks.run import integrity
from tfckpt_hooks.run.diagnosis import repair_command
from tfckpt_hooks.run.ownership import despite_races
from tfckpt_hooks.run.reader import RunReader
from tfckpt_hooks.runtime.clock import Clock
from tfckpt_hooks.storage.connection import connect
from tfckpt_hooks.storage.location import Location
from tfckpt_hooks.training.settings import Settings

_READERS = ("evaluate", "predict", "export_saved_model")


class _UnusableState(CheckpointError):
    pass


def give_readers_the_latest(estimator: Any, latest: Callable[[Any], str | None]) -> None:
    """Where they are called without a `checkpoint_path`, they get `latest(estimator)`."""
    for name in _READERS:
        stock = vars(estimator).setdefault(f"_tfckpt_stock_{name}", getattr(estimator, name))
        if "checkpoint_path" in inspect.signature(stock).parameters:
            setattr(estimator, name, types.MethodType(_reader(name, stock, latest), estimator))


def find_latest(location: Location, settings: Settings) -> str | None:
    """Waits out an outage, and takes nothing over. None only if the run has no checkpoint."""
    make_visible()
    clock, project = Clock(), settings.user_project
    connection = connect(
        location, settings.retry, settings.rate, project, clock, EventLog(clock.time), public=True
    )
    reader = RunReader(connection.store, connection.open_folder, integrity.SIZES)

    def find() -> str | None:
        stored = reader.read_state()
        if stored.state:
            named = reader.locate(stored.state.latest)
            if named.verdict.may_load:
                return named.path
            problem = f"names {stored.state.latest}, and {named.verdict.objection}"
        elif stored.info or any(c.index_file for c in reader.checkpoints(names.DEFAULT_BASENAME)):
            problem = f"cannot be used, as {stored.problem}"
        else:
            return None
        raise _UnusableState(
            f"The state file of {location} {problem}. Pass a checkpoint_path, or run: "
            f"{repair_command(str(location))}"
        )

    with contextlib.closing(connection):
        # A job may commit or delete between two of these requests.
        return retry_at_once(lambda: despite_races(find), (_UnusableState,))


def _reader(name: str, stock: Any, latest: Callable[[Any], str | None]) -> Callable[..., Any]:
    is_lazy = inspect.isgeneratorfunction(inspect.unwrap(stock))

    def read(self: Any, *args: Any, **kwargs: Any) -> Any:
        method = vars(self)[f"_tfckpt_stock_{name}"]  # A deep copy then reads by itself.
        call = inspect.signature(method).bind(*args, **kwargs)
        if not call.arguments.get("checkpoint_path"):
            call.arguments["checkpoint_path"] = latest(self)
        return method(*call.args, **call.kwargs)

    def read_lazily(self: Any, *args: Any, **kwargs: Any) -> Any:
        yield from read(self, *args, **kwargs)

    return functools.wraps(getattr(stock, "__func__", stock))(read_lazily if is_lazy else read)
