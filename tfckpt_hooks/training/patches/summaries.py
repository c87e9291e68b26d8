"""FileWriters and gin's hook, which go around the Saver: led through the stage instead."""

from __future__ import annotations

import contextlib
import os
import tempfile
from pathlib import Path
from typing import Any, Callable, Iterator

import tensorflow.compat.v1 as tf
from tensorflow.python.summary.writer import event_file_writer, writer

from tfckpt_hooks.events import logger
from tfckpt_hooks.formats import names
from tfckpt_hooks.publish.side_files import SideFileSender
from tfckpt_hooks.storage.location import Location, folder_within
from tfckpt_hooks.training.patches import named, overriding
from tfckpt_hooks.training.patches.gin import without_our_settings
from tfckpt_hooks.training.patches.graph_export import export_graph
from tfckpt_hooks.training.patches.loop import TrainingLoop
from tfckpt_hooks.training.summaries.event_files import (
    EventFiles,
    NullEventWriter,
    StagedEventWriter,
    ordered_suffix,
)


class IdleEventWriter(NullEventWriter):
    """Is a FileWriter's inside between `train()` calls. It opens a file only once it is used."""

    def __init__(self, logdir: str) -> None:
        super().__init__(logdir)
        self._stock: Any = None

    def add_event(self, event: Any) -> None:
        if self._stock is None:
            self._stock = event_file_writer.EventFileWriter(
                self._logdir, filename_suffix=ordered_suffix()
            )
        self._stock.add_event(event)

    def flush(self) -> None:
        if self._stock:
            self._stock.flush()

    def close(self) -> None:
        stock, self._stock = self._stock, None
        if stock:
            stock.close()


def stage_side_files(
    loop: TrainingLoop, location: Location, event_files: EventFiles, sender: SideFileSender
) -> None:
    for file_writer in loop.file_writers():
        logdir, inner = file_writer.get_logdir(), file_writer.event_writer
        is_replaceable = isinstance(inner, (event_file_writer.EventFileWriter, IdleEventWriter))
        if event_files.is_in_model_dir(logdir) and is_replaceable:
            loop.patches.enter_context(_redirecting(file_writer, event_files.writer_for(logdir)))
    for hook in named(loop.hooks, "GinConfigSaverHook"):
        folder = folder_within(location, os.fspath(hook._output_dir))
        if folder is not None:
            _stage_gin_config(loop, hook, folder, sender)


def stage_graph(saver: Any, sender: SideFileSender, events: StagedEventWriter) -> bytes:
    """Returns the bytes of every checkpoint's `.meta`."""
    graph = export_graph(saver)
    events.add_graph(graph.graph_def, graph.meta_graph)
    sender.put(names.GRAPH, graph.text)
    return graph.meta_graph


def seed_file_writer_cache(logdir: str) -> None:
    """Caches an idle writer, or the first hook would open a file in a bucket that may be down."""
    idle = bare_file_writer(IdleEventWriter(os.fspath(logdir)))
    with tf.summary.FileWriterCache._lock:
        tf.summary.FileWriterCache._cache.setdefault(logdir, idle)


def silence(loop: TrainingLoop) -> None:
    """Stops the writes of a worker that is not the chief, yet was given the chief's hooks."""
    silenced = False

    def open_session(create: Callable[[], Any]) -> Any:
        nonlocal silenced
        if not silenced:
            silenced = True
            loop.override(loop.build_saver(), "save", _do_nothing)
            loop.drop_graph_files()
            nowhere = bare_file_writer(NullEventWriter(loop.save_dir))
            loop.override(loop.saver_hook, "_summary_writer", nowhere)
            for hook in named(loop.hooks, "GinConfigSaverHook"):
                loop.override(hook, "after_create_session", _do_nothing)
        return create()

    def close(stock_close: Callable[[], None], failed: bool) -> None:
        with loop.patches:
            stock_close()

    loop.intercept(open_session, close)


def bare_file_writer(event_writer: object) -> Any:
    """Makes a FileWriter without touching a file."""
    file_writer = tf.summary.FileWriter.__new__(tf.summary.FileWriter)
    writer.SummaryToEventTransformer.__init__(file_writer, event_writer)
    file_writer._closed = False
    return file_writer


@contextlib.contextmanager
def _redirecting(file_writer: Any, event_writer: NullEventWriter) -> Iterator[None]:
    """Swaps the inside of a FileWriter, since hooks that began earlier already hold the outside."""
    previous, file_writer.event_writer = file_writer.event_writer, event_writer
    try:
        previous.close()
    except (tf.errors.OpError, RuntimeError) as error:
        logger.warning("The event file that TensorFlow had begun was not closed: %s", error)
    try:
        yield
    finally:
        file_writer.event_writer = IdleEventWriter(os.fspath(previous.get_logdir()))


def _stage_gin_config(loop: TrainingLoop, hook: Any, folder: str, sender: SideFileSender) -> None:
    stock = hook.after_create_session

    def after_create_session(*args: Any, **kwargs: Any) -> None:
        file_writer = hook._summary_writer or tf.summary.FileWriterCache.get(hook._output_dir)
        with tempfile.TemporaryDirectory() as scratch, overriding(hook, "_output_dir", scratch):
            with overriding(hook, "_summary_writer", file_writer):
                stock(*args, **kwargs)
            for path in Path(scratch).iterdir():
                config = without_our_settings(path.read_text(encoding="utf-8"))
                sender.put(folder + path.name, config.encode())
        sender.send()

    loop.override(hook, "after_create_session", after_create_session)


def _do_nothing(*args: object, **kwargs: object) -> None:
    return None
