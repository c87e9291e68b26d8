"""A session creator's RestoreV2 ops, and a way to give their consumers values from elsewhere.

The Saver's own assignments stay, and so do their errors for a model that has changed.
"""

from __future__ import annotations

import collections
import contextlib
import os
import traceback
from typing import Any, Callable, ContextManager, Iterator, NamedTuple, Sequence

import numpy as np
import tensorflow.compat.v1 as tf

from tfckpt_hooks.runtime.clock import Clock
from tfckpt_hooks.runtime.threads import in_background
from tfckpt_hooks.training.patches import overriding
from tfckpt_hooks.training.patches.global_patches import handling
from tfckpt_hooks.training.patches.graph_edits import move_consumers, needed_by
from tfckpt_hooks.training.patches.masters import may_change_shape
from tfckpt_hooks.training.patches.quick_ops import add_op

# Given a session, it brings the values there and yields the feeds that make the graph use them.
Loader = Callable[[Any], ContextManager["dict[Any, Any]"]]


class Read(NamedTuple):
    """One output of a RestoreV2."""

    name: str
    slice_spec: str
    tensor: Any


def restoring_through(
    creator: Any, prepare: Callable[[str, Sequence[Read]], Loader | None]
) -> ContextManager[None]:
    """Calls `prepare(path, reads)` before each session, while it can still add ops."""
    stock_create = creator.create_session
    found: dict[Any, dict[str | None, list[Read]]] = {}  # Once, as `divert` adds more such ops.

    def reads_of(target: Any) -> dict[str | None, list[Read]]:
        if target not in found:
            found[target] = _find_reads(target)
        return found[target]

    def create_session() -> Any:
        scaffold, path = creator._scaffold, creator._checkpoint_filename_with_path
        scaffold.finalize()
        graph, saver = tf.get_default_graph(), scaffold.saver
        graph._unsafe_unfinalize()
        path, wanted = path and os.fsdecode(path), []
        if path and getattr(saver, "saver_def", None):
            target = saver.saver_def.restore_op_name
            wanted = [(path, reads_of(graph.as_graph_element(target)).get(None, []))]
        elif not path and isinstance(scaffold.init_op, tf.Operation):
            target = scaffold.init_op  # It holds any warm start.
            wanted = [(at, reads) for at, reads in reads_of(target).items() if at]
        loaders = list(filter(None, (prepare(at, reads) for at, reads in wanted if reads)))
        with _closing_on_error(), contextlib.ExitStack() as patches:
            if loaders:
                patches.enter_context(_loading_first(creator, target, path, loaders))
            return stock_create()

    return overriding(creator, "create_session", create_session)


def reads_to_resume(creator: Any) -> list[Read]:
    """Returns what a resume must find in its checkpoint; none for a Saver that restores by hand."""
    saver = creator._scaffold.saver
    if getattr(saver.restore, "__func__", None) is not tf.train.Saver.restore:
        return []
    target = tf.get_default_graph().as_graph_element(saver.saver_def.restore_op_name)
    return _find_reads(target).get(None, [])


def assigned_shape(read: Read) -> tuple[int, ...] | None:
    """Returns the shape of the variable that it goes into unchanged, if that is fixed."""
    tensor = read.tensor
    while len(tensor.consumers()) == 1:
        (op,) = tensor.consumers()
        if op.type == "Identity":
            tensor = op.outputs[0]
            continue
        if op.type == "Assign" and op.get_attr("validate_shape"):
            shape = op.inputs[0].shape
        elif op.type == "AssignVariableOp" and op.inputs[0].op.type == "VarHandleOp":
            shape = tf.TensorShape(op.inputs[0].op.get_attr("shape"))
        else:
            break
        is_fixed = shape.is_fully_defined() and not may_change_shape(op.inputs[0].op)
        return tuple(shape.as_list()) if is_fixed else None
    return None


def divert(reads: Sequence[Read], values: Sequence[Any], unless: Any) -> None:
    """Gives the reads' consumers `values`. The reads then run only when the op `unless` does."""
    for op in {read.tensor.op: None for read in reads}:
        op._add_control_input(unless)
    for read, value in zip(reads, values):
        users = read.tensor.consumers()
        move_consumers(read.tensor, add_op("Merge", [read.tensor, value]), users)


@contextlib.contextmanager
def _closing_on_error() -> Iterator[None]:
    """Closes the session whose restore has failed, which only the error's frames still hold.

    The garbage collector would, much later, and wait for ever if its master has gone by then.
    """
    try:
        yield
    except Exception as error:
        found = (frame.f_locals.get("sess") for frame, _ in traceback.walk_tb(error.__traceback__))
        for session in {one for one in found if isinstance(one, tf.Session)}:
            in_background(Clock(), "close", session.close)
        raise


def _find_reads(target: Any) -> dict[str | None, list[Read]]:
    """Returns the reads that `target` needs, by checkpoint; under None if the path is fed."""
    start = target if isinstance(target, tf.Operation) else target.op
    ops = [op for op in needed_by([start]) if op.type == "RestoreV2"]
    # A diverted op never runs, and nor would one that has it as a control input.
    ops = [op for op in ops if not (op._control_flow_context or op._control_outputs)]
    found: dict[str | None, list[Read]] = {}
    for op in sorted(ops, key=lambda op: op._id):
        path, names, specs = map(tf.get_static_value, op.inputs)
        is_fed = op.inputs[0].op.type in ("Placeholder", "PlaceholderWithDefault")
        if names is not None and specs is not None and (is_fed or path is not None):
            reads = found.setdefault(None if is_fed else os.fsdecode(np.asarray(path).item()), [])
            reads += map(Read, map(os.fsdecode, names), map(os.fsdecode, specs), op.outputs)
    return found


def _loading_first(
    creator: Any, target: Any, path: str | None, loaders: list[Loader]
) -> ContextManager[None]:
    """Has `loaders` feed the first run of `target`, in the session that is about to be made."""
    manager, undo = creator._get_session_manager(), contextlib.ExitStack()
    stock = manager._restore_checkpoint

    def watch(session: Any) -> Any:
        stock_run = session.run

        def run(fetches: Any, feed_dict: Any = None, *args: Any, **kwargs: Any) -> Any:
            is_target = fetches is target or (isinstance(fetches, str) and fetches == target)
            if not is_target or (path and path not in map(os.fsdecode, feed_dict.values())):
                return stock_run(fetches, feed_dict, *args, **kwargs)
            undo.close()
            with contextlib.ExitStack() as stack:
                feeds = [stack.enter_context(loader(session)) for loader in loaders]
                feed_dict = dict(collections.ChainMap(*feeds, feed_dict or {}))
                return stock_run(fetches, feed_dict, *args, **kwargs)

        undo.enter_context(overriding(session, "run", run))
        return session

    def restore_checkpoint(master: str, saver: Any, **options: Any) -> Any:
        if not path:
            session, is_restored = stock(master, saver, **options)
            return watch(session), is_restored
        stock_restore = saver.restore
        restore = overriding(saver, "restore", lambda sess, at: stock_restore(watch(sess), at))
        with restore, handling(checkpoint_exists_internal=exists):
            return stock(master, saver, **options)

    def exists(stock_exists: Any, checkpoint_prefix: str) -> Any:
        """Spares TensorFlow's listing of what we have just found, which is slow among 503s."""
        return checkpoint_prefix == path or stock_exists(checkpoint_prefix)

    return overriding(manager, "_restore_checkpoint", restore_checkpoint)
