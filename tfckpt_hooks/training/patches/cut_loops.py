"""Makes the pieces of a TPU loop that we have cut look like the whole, to the graph and to hooks.

Two things happen once for each loop, and would give other weights if they happened more often:
what the graph computes before the loop, such as T5's learning rate, and what users' hooks do.
"""

from __future__ import annotations

import threading
from typing import Any, Callable, Protocol

import tensorflow.compat.v1 as tf

from tfckpt_hooks.training.patches import named, overriding
from tfckpt_hooks.training.patches.graph_edits import move_consumers, needed_by, reach
from tfckpt_hooks.training.patches.loop import TrainingLoop

_ENTRIES = ("Enter", "While", "StatelessWhile")
_COMPOSITES = (tf.SparseTensor, tf.IndexedSlices)
_READING = ("VarHandleOp", "ReadVariableOp", "VariableV2", "VarIsInitializedOp")
_FOR_EVERY_LOOP = (
    "TPUInfeedOutfeedSessionHook",
    "_TPUStopAtStepHook",
    "GracefulShutdownHook",
    "InstallSignalHandlerHook",
    "NanTensorHook",
)


class LoopInputs:
    """The values that the graph computes from its state just before it enters a loop.

    `others` names those that do not come from the global step, and that we cannot hold still.
    """

    def __init__(self, loop_length: Any) -> None:
        entries = (op for op in tf.get_default_graph().get_operations() if op.type in _ENTRIES)
        sources = reach((source for op in entries for source in _sources(op)), _sources)
        stateful = [op for op in sources if op.op_def.is_stateful and not _reads(op, loop_length)]
        step = tf.train.get_global_step()
        self._step_reads = [op for op in stateful if _reads(op, step)]
        self.others = sorted(op.name for op in stateful if op not in self._step_reads)
        self._steps_done: Any = None

    def freeze_the_step(self) -> None:
        """Changes the graph, so that with `feed` they see the step at which the whole began."""
        if self._step_reads:
            dtype = self._step_reads[0].outputs[0].dtype
            self._steps_done = tf.placeholder_with_default(tf.zeros([], dtype), [], "steps_done")
        for read in self._step_reads:
            (value,), users = read.outputs, read.outputs[0].consumers()
            with tf.device(read.device):
                move_consumers(value, value - self._steps_done, users)

    def feed(self, steps_done: int) -> dict[Any, int]:
        return {} if self._steps_done is None else {self._steps_done: steps_done}


def _sources(op: Any) -> list[Any]:
    """Returns the ops outside any loop whose values it takes. A variable's handle is no value."""
    inputs = (tensor.op for tensor in op.inputs if tensor.dtype != tf.resource)
    return [source for source in inputs if not _is_in_a_loop(source)]


def _is_in_a_loop(op: Any) -> bool:
    context = op._control_flow_context
    while context and not context.IsWhileContext():
        context = context.outer_context
    return context is not None


def _reads(op: Any, variable: Any) -> bool:
    return op.type == "ReadVariableOp" and op.inputs[0] is getattr(variable, "handle", None)


class Piece(Protocol):
    """Where in its whole loop the running piece lies."""

    is_first: bool  # In this session, which may have begun within the loop.
    is_last: bool
    steps_done: int
    first_step: int  # Of the whole.

    def note_steering(self, hook: str) -> None:
        """Hears of a hook that has fed the loop a value, or has changed a variable for it."""


def show_whole_loops(loop: TrainingLoop, piece: Piece) -> None:
    """Calls a hook's `before_run` before a loop's first piece, and `after_run` after its last."""
    for hook in loop.hooks:
        if not any(named([hook], kind) for kind in _FOR_EVERY_LOOP):
            whole = _WholeLoops(hook, piece)
            loop.override(hook, "before_run", whole.before_run)
            loop.override(hook, "after_run", whole.after_run)


class _WholeLoops:
    def __init__(self, hook: Any, piece: Piece) -> None:
        self._before, self._after = hook.before_run, hook.after_run
        self._name, self._piece = type(hook).__name__, piece
        self._step = tf.train.get_global_step()
        self._step_reads = [self._step, *tf.get_collection("global_step_read_op_cache")]

    def before_run(self, context: Any) -> Any:
        if self._piece.is_first:  # Its own context, so that a request to stop waits for the end.
            self._context = tf.train.SessionRunContext(context.original_args, context.session)
            with overriding(context.session, "run", self._watching(context.session)):
                self._request = self._before(self._context)
            if self._request and self._request.feed_dict:
                self._piece.note_steering(self._name)
        if self._request is None or self._piece.is_last:
            return self._request
        return self._request._replace(fetches=None)

    def after_run(self, context: Any, values: Any) -> None:
        if self._piece.is_last:
            if self._context.stop_requested:
                context.request_stop()
            self._after(context, self._as_for_the_whole(values))

    def _as_for_the_whole(self, values: Any) -> Any:
        """Has a step that was fetched with the last piece be the one at which the whole began."""
        fetches = tf.nest.flatten(self._request and self._request.fetches)
        is_step = [any(fetch is step for step in self._step_reads) for fetch in fetches]
        if not (self._piece.steps_done and any(is_step)):
            return values
        pairs, first = zip(tf.nest.flatten(values.results), is_step), self._piece.first_step
        results = [type(value)(first) if is_one else value for value, is_one in pairs]
        return values._replace(results=tf.nest.pack_sequence_as(values.results, results))

    def _watching(self, session: Any) -> Callable[..., Any]:
        stock, trainer = session.run, threading.current_thread()

        def run(fetches: Any, *args: Any, **kwargs: Any) -> Any:
            result = stock(fetches, *args, **kwargs)
            if threading.current_thread() is not trainer:
                return result
            if _may_write(session.graph, fetches):
                self._piece.note_steering(self._name)
            return result - self._piece.steps_done if fetches is self._step else result

        return run


def _may_write(graph: Any, fetches: Any) -> bool:
    leaves = tf.nest.flatten(fetches)
    tensors = (one.values if isinstance(one, _COMPOSITES) else one for one in leaves)
    elements = map(graph.as_graph_element, tensors)
    ops = (one if isinstance(one, tf.Operation) else one.op for one in elements)
    return any(op.op_def.is_stateful and op.type not in _READING for op in needed_by(ops))
