"""Estimator's readers: their sessions, and the checkpoints and event files that they open."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
from typing import Any, Callable

import tensorflow.compat.v1 as tf

from tfckpt_hooks.training.patches import overriding, running_calls
from tfckpt_hooks.training.patches.estimator import reader_of
from tfckpt_hooks.training.patches.global_patches import Handler, handle_always, handling
from tfckpt_hooks.training.patches.restore_ops import restoring_through

# It is given our reader and the call's arguments, which it may change before it calls `stock()`.
Reading = Callable[[Any, "dict[str, Any]", Callable[[], Any]], Any]


def route_readers(evaluate: Reading, predict: Reading, export: Reading) -> None:
    """Has every Estimator that is attached, or that we have trained, read in these ways."""

    def find(estimator: Any, *args: Any) -> Any:
        return reader_of(estimator)

    handle_always(
        evaluate=through_reader(evaluate, find),
        predict=through_reader(predict, find),
        _export_all_saved_models=through_reader(export, find),
    )


def through_reader(read: Reading, find_reader: Callable[..., Any]) -> Handler:
    """Returns a handler that calls `read`, or goes the stock way if there is no reader."""

    def handle(stock: Any, *args: Any, **kwargs: Any) -> Any:
        reader = find_reader(*args)
        if reader is None:
            return stock(*args, **kwargs)
        call = inspect.signature(stock).bind_partial(*args, **kwargs)  # Gin may give the rest.
        return read(reader, call.arguments, lambda: stock(*call.args, **call.kwargs))

    return handle


def make_sessions_by(
    prepare: Callable[..., Any], make: Callable[[Callable[[], Any]], Any]
) -> tuple[contextlib.ExitStack, list[Any]]:
    """Has each session of the loop whose hook is calling made by `make(stock)`.

    `prepare` is for `restoring_through`. Returns the patches and the loop's hooks.
    """
    call, patches = next(running_calls("_MonitoredSession", "__init__")), contextlib.ExitStack()
    creator = call["session_creator"]
    if isinstance(creator, tf.train.ChiefSessionCreator):
        patches.enter_context(restoring_through(creator, prepare))
        make_one = functools.partial(make, creator.create_session)
        patches.enter_context(overriding(creator, "create_session", make_one))
    return patches, list(call["hooks"])


def opening_event_files(
    make: Callable[[str, Callable[[], Any]], Any],
) -> contextlib.AbstractContextManager[None]:
    """Gives each FileWriter that this thread makes the event writer `make(logdir, stock)`."""

    def open_file(stock: Any, logdir: Any, *args: Any, **kwargs: Any) -> Any:
        return make(str(logdir), lambda: stock(logdir, *args, **kwargs))

    return handling(EventFileWriter=open_file)


def finding_checkpoints(
    find: Callable[[str, Callable[[], Any]], Any],
) -> contextlib.AbstractContextManager[None]:
    """Has `find(path, stock)` tell this thread's warm starts which checkpoint a path stands for."""

    def find_checkpoint(stock: Any, path: Any) -> Any:
        return stock(path) if path is None else find(os.fsdecode(path), lambda: stock(path))

    return handling(_get_checkpoint_filename=find_checkpoint)
