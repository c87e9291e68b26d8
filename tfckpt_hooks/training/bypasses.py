"""Writers that go around the Saver: led through the stage where possible, and named where not."""

from __future__ import annotations

import contextlib
import tempfile
from pathlib import Path
from typing import Any, Callable, Iterator

import tensorflow.compat.v1 as tf

from tfckpt_hooks.errors import SettingError
from tfckpt_hooks.log import logger
from tfckpt_hooks.publish.writer import Writer
from tfckpt_hooks.storage.location import Location, parse_location
from tfckpt_hooks.training import internals
from tfckpt_hooks.training.gin_names import without_our_settings
from tfckpt_hooks.training.summaries import (
    IdleEventWriter,
    NullEventWriter,
    StagedEventWriter,
    redirecting,
)


@contextlib.contextmanager
def staging_side_files(loop: internals.TrainingLoop, writer: Writer) -> Iterator[StagedEventWriter]:
    """Yields the writer of `model_dir`'s own event file."""
    events = {"": StagedEventWriter(loop.save_dir, "", writer.side_files)}
    with contextlib.ExitStack() as stack:
        for file_writer in loop.file_writers():
            logdir = file_writer.get_logdir()
            folder = _folder_within(writer.location, logdir)
            replaceable = (internals.StockEventWriter, IdleEventWriter)
            if folder is not None and isinstance(file_writer.event_writer, replaceable):
                events.setdefault(folder, StagedEventWriter(logdir, folder, writer.side_files))
                stack.enter_context(redirecting(file_writer, events[folder]))
        for hook in internals.named(loop.hooks, "GinConfigSaverHook"):
            folder = _folder_within(writer.location, internals.gin_hook_folder(hook))
            if folder is not None:
                stack.enter_context(_staging_gin_config(hook, folder, writer))
        yield events[""]


def stage_graph(meta_graph: Any, writer: Writer, events: StagedEventWriter) -> bytes:
    """Returns the bytes of every step's `.meta`."""
    serialized: bytes = meta_graph.SerializeToString()
    events.add_graph(meta_graph, serialized)
    writer.side_files.put("graph.pbtxt", str(meta_graph.graph_def).encode())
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


def warn_of_other_writers(loop: internals.TrainingLoop) -> None:
    found = []
    if internals.named(loop.hooks, "CheckpointInputPipelineHook"):
        found.append("The input pipeline's own Saver (checkpoint_input_pipeline)")
    if sum(isinstance(hook, tf.train.CheckpointSaverHook) for hook in loop.hooks) > 1:
        found.append("A second CheckpointSaverHook")
    if any(op.type == "CreateSummaryFileWriter" for op in tf.get_default_graph().get_operations()):
        found.append("A summary writer in the graph (tpu_summaries, or a host_call)")
    for what in found:
        logger.warning(
            "%s writes straight to its folder, so an outage there can still pause or roll back "
            "training. Turn it off, or raise GCS_RETRY_CONFIG_MAX_RETRIES where it runs.",
            what,
        )


def _staging_gin_config(
    hook: Any, folder: str, writer: Writer
) -> contextlib.AbstractContextManager[None]:
    stock = hook.after_create_session

    def after_create_session(*args: Any, **kwargs: Any) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            with internals.gin_hook_writing_to(hook, scratch):
                stock(*args, **kwargs)
            for path in Path(scratch).iterdir():
                config = without_our_settings(path.read_text(encoding="utf-8"))
                writer.side_files.put(folder + path.name, config.encode())
        writer.send_side_files()

    return internals.overriding(hook, "after_create_session", after_create_session)


def _folder_within(model_dir: Location, path: str) -> str | None:
    """As a prefix for object names, or None if `path` is elsewhere."""
    try:
        root, inner = f"{model_dir}/", f"{parse_location(path)}/"
    except SettingError:
        return None
    return inner[len(root) :] if inner.startswith(root) else None


def _do_nothing(*args: object, **kwargs: object) -> None:
    return None
