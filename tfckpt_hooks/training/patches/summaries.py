"""Writers that go around the Saver: led through the stage where possible, and named where not."""

from __future__ import annotations

import contextlib
import tempfile
from pathlib import Path
from typing import Any, Callable, Iterator

from tfckpt_hooks.formats import names
from tfckpt_hooks.publish.background import BackgroundPublisher
from tfckpt_hooks.storage.location import folder_within
from tfckpt_hooks.training.patches import loop as internals
from tfckpt_hooks.training.patches.gin import without_our_settings
from tfckpt_hooks.training.summaries.event_files import EventFiles
from tfckpt_hooks.training.summaries.event_writers import (
    IdleEventWriter,
    NullEventWriter,
    StagedEventWriter,
    redirecting,
)


@contextlib.contextmanager
def staging_side_files(
    loop: internals.TrainingLoop, writer: BackgroundPublisher
) -> Iterator[EventFiles]:
    with contextlib.ExitStack() as stack:
        events = stack.enter_context(contextlib.closing(EventFiles(writer)))
        for file_writer in loop.file_writers():
            logdir = file_writer.get_logdir()
            replaceable = (internals.StockEventWriter, IdleEventWriter)
            if events.is_in_model_dir(logdir) and isinstance(file_writer.event_writer, replaceable):
                stack.enter_context(redirecting(file_writer, events.writer_for(logdir)))
        for hook in internals.named(loop.hooks, "GinConfigSaverHook"):
            folder = folder_within(writer.location, internals.gin_hook_folder(hook))
            if folder is not None:
                stack.enter_context(_staging_gin_config(hook, folder, writer))
        yield events


def stage_graph(meta_graph: Any, writer: BackgroundPublisher, events: StagedEventWriter) -> bytes:
    """Returns the bytes of every step's `.meta`."""
    serialized: bytes = meta_graph.SerializeToString()
    events.add_graph(meta_graph, serialized)
    writer.side_files.put(names.GRAPH, str(meta_graph.graph_def).encode())
    return serialized


def silence(loop: internals.TrainingLoop) -> None:
    """For a worker that is not the chief, yet was given the chief's hooks."""
    undo = contextlib.ExitStack()
    silenced = False

    def open_session(create: Callable[[], Any]) -> Any:
        nonlocal silenced
        if not silenced:
            silenced = True
            undo.enter_context(internals.overriding(loop.build_saver(), "save", _do_nothing))
            undo.enter_context(loop.without_graph_files())
            nowhere = internals.bare_file_writer(NullEventWriter(loop.save_dir))
            undo.enter_context(loop.with_summary_writer(nowhere))
            for hook in internals.named(loop.hooks, "GinConfigSaverHook"):
                undo.enter_context(internals.overriding(hook, "after_create_session", _do_nothing))
        return create()

    def close(stock_close: Callable[[], None], failed: bool) -> None:
        with undo:
            stock_close()

    loop.intercept(open_session, close)


def _staging_gin_config(
    hook: Any, folder: str, writer: BackgroundPublisher
) -> contextlib.AbstractContextManager[None]:
    stock = hook.after_create_session

    def after_create_session(*args: Any, **kwargs: Any) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            with internals.gin_hook_writing_to(hook, scratch):
                stock(*args, **kwargs)
            for path in Path(scratch).iterdir():
                config = without_our_settings(path.read_text(encoding="utf-8"))
                writer.side_files.put(folder + path.name, config.encode())
        writer.sender.send()

    return internals.overriding(hook, "after_create_session", after_create_session)


def _do_nothing(*args: object, **kwargs: object) -> None:
    return None
