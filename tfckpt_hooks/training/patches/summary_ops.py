"""Rewrites the graph so that its summary writers fill queues instead of files.

A `host_call` writes its summaries from a worker, through TensorFlow's own client, on the thread
that empties the TPU's outfeed. When the bucket fails, the TPU stands still. A worker may have no
other place to write to, and takes no code of ours, so the ops themselves are replaced.
"""

from __future__ import annotations

import contextlib
import itertools
import os
from typing import Any, Iterator, NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf

from tfckpt_hooks.training.patches.graph_edits import (
    functions_of,
    move_consumers,
    op_types_in_functions,
)

QUEUED_TYPES = [tf.float64, tf.int64, tf.string, tf.string]  # Time, step, kind, serialised proto.
SUMMARY, GRAPH, EVENT, FOLDER = "summary", "graph", "event", "folder"

_WRITER, _OPENER = "SummaryWriter", "CreateSummaryFileWriter"
_IDLE = {"FlushSummaryWriter", "CloseSummaryWriter"}
_SUFFIX = "_tfckpt"
# The first mark puts an op into the TPU's step. With the second, that part of it runs on the host.
_ON_TPU = "_tpu_replicate"
_TPU_MARKS = (_ON_TPU, "_xla_outside_compilation")


class _Encoder(NamedTuple):
    """The op that makes the same Summary as a writing op, from those of its inputs."""

    type: str
    inputs: tuple[int, ...]
    attributes: tuple[str, ...]


_ENCODERS = {
    "WriteSummary": _Encoder("TensorSummaryV2", (3, 2, 4), ("T",)),
    "WriteScalarSummary": _Encoder("ScalarSummary", (2, 3), ("T",)),
    "WriteHistogramSummary": _Encoder("HistogramSummary", (2, 3), ("T",)),
    "WriteImageSummary": _Encoder("ImageSummary", (2, 3), ("T", "max_images")),
    "WriteAudioSummary": _Encoder("AudioSummaryV2", (2, 3, 4), ("max_outputs",)),
    "WriteRawProtoSummary": _Encoder("MergeSummary", (2,), ("N",)),
}
_REPLACED = {*_ENCODERS, "WriteGraphSummary", "ImportEvent", _OPENER, *_IDLE}


def find_writers(graph: Any) -> dict[Any, str | None]:
    """Returns each writer op with its folder, or None if that is known only as the graph runs."""
    writers = {}
    for op in graph.get_operations():
        if op.type == _WRITER:
            openers = _openers(op)
            logdir = tf.get_static_value(openers[0].inputs[1]) if openers else None
            writers[op] = None if logdir is None else os.fsdecode(np.asarray(logdir).item())
    return writers


def makes_writers_as_it_runs(graph: Any) -> bool:
    """Says whether a loop, a function or a TPU replica makes or opens one, out of our reach."""
    return _WRITER in op_types_in_functions(graph) or any(
        _ON_TPU in op.node_def.attr or (context and context.GetWhileContext()) or not _openers(op)
        for op in graph.get_operations()
        if op.type == _WRITER
        for context in [op._control_flow_context]
    )


def replace_with_queues(graph: Any, writers: list[Any]) -> list[Any]:
    """Returns a queue for each writer, which must be all of the graph's."""
    renamed = _rewrite_functions(graph)
    queues = []
    for writer in writers:
        with tf.device(writer.device):
            queue = tf.FIFOQueue(
                2**31 - 1, QUEUED_TYPES, [[]] * len(QUEUED_TYPES), name="summaries"
            )
        move_consumers(writer.outputs[0], queue.queue_ref, writer.outputs[0].consumers())
        queues.append(queue)
    for op in graph.get_operations():
        if op.type in _REPLACED:
            _replace_op(graph, op, _stand_in(op.node_def))
        elif op.type in renamed:
            call = tf.NodeDef(name="call", op=renamed[op.type], attr=op.node_def.attr)
            call.input.extend(f"${position}" for position in range(len(op.inputs)))
            _replace_op(graph, op, [call])
        elif renamed and any(tensor.dtype == tf.resource for tensor in op.inputs):
            node = op.node_def
            for name in _rename_calls(node, renamed):
                op._set_attr(name, node.attr[name])
    return queues


def _openers(writer: Any) -> list[Any]:
    return [user for user in writer.outputs[0].consumers() if user.type == _OPENER]


def _stand_in(old: Any) -> list[Any]:
    """Returns nodes that do `old`'s work, in order. An input "$N" is its N-th, else a node's."""
    if old.op in _IDLE:
        return [tf.NodeDef(name="idle", op="NoOp")]
    step, kind, payload = "step", SUMMARY, "encode"
    nodes = _first_element(step, "$1", tf.AttrValue(type=tf.int64.as_datatype_enum))
    if old.op in _ENCODERS:
        encoder = _ENCODERS[old.op]
        given = {**old.attr, "N": tf.AttrValue(i=1)}
        attributes = {name: given[name] for name in encoder.attributes if name in given}
        inputs = [f"${position}" for position in encoder.inputs]
        if old.op == "WriteScalarSummary":
            nodes += _first_element("value", inputs[1], attributes["T"])
            inputs[1] = "value"
        nodes.append(tf.NodeDef(name=payload, op=encoder.type, input=inputs, attr=attributes))
    elif old.op == "WriteGraphSummary":
        kind, payload = GRAPH, "$2"
    else:
        nodes, payload = [_constant(step, 0, tf.int64)], "$1"
        kind = FOLDER if old.op == _OPENER else EVENT
    types = tf.AttrValue(list={"type": [dtype.as_datatype_enum for dtype in QUEUED_TYPES]})
    after = [f"^{node.name}" for node in nodes]
    return [
        *nodes,
        _constant("kind", kind, tf.string),
        tf.NodeDef(name="time", op="Timestamp", input=after),
        tf.NodeDef(
            name="enqueue",
            op="QueueEnqueueV2",
            input=["$0", "time", step, "kind", payload],
            attr={"Tcomponents": types},
        ),
    ]


def _first_element(name: str, source: str, dtype: Any) -> list[Any]:
    """Returns nodes that make a scalar of it, as the writing ops do of a tensor of any shape."""
    index = tf.AttrValue(type=tf.int32.as_datatype_enum)
    flat, first, shaping = f"{name}_flat", f"{name}_first", {"T": dtype, "Tshape": index}
    constants = {f"{name}_{n}": value for n, value in enumerate([[-1], [0], [1], []])}
    any_length, start, length, no_dimensions = constants
    return [
        *(_constant(*constant, tf.int32) for constant in constants.items()),
        tf.NodeDef(name=flat, op="Reshape", input=[source, any_length], attr=shaping),
        tf.NodeDef(
            name=first, op="Slice", input=[flat, start, length], attr={"T": dtype, "Index": index}
        ),
        tf.NodeDef(name=name, op="Reshape", input=[first, no_dimensions], attr=shaping),
    ]


def _constant(name: str, value: object, dtype: Any) -> Any:
    attributes = {
        "dtype": tf.AttrValue(type=dtype.as_datatype_enum),
        "value": tf.AttrValue(tensor=tf.make_tensor_proto(value, dtype)),
    }
    return tf.NodeDef(name=name, op="Const", attr=attributes)


def _replace_op(graph: Any, old: Any, nodes: list[Any]) -> None:
    """Puts `nodes` where `old` is: on its device, in its branch, and on its side of the TPU."""
    marks = _tpu_marks(old.node_def)
    made: dict[str, Any] = {}
    with _beside(graph, old):
        for node in nodes:
            inputs = [
                old.inputs[int(name[1:])] if name[0] == "$" else made[name].outputs[0]
                for name in node.input
                if name[0] != "^"
            ]
            after = [made[name[1:]] for name in node.input if name[0] == "^"]
            attributes = {name: value for name, value in node.attr.items() if name not in marks}
            new = graph.create_op(node.op, inputs, name=node.name, attrs=attributes)
            new._add_control_inputs([*after, *old.control_inputs])
            for name, value in marks.items():
                new._set_attr(name, value)
            made[node.name] = new
    for old_output, new_output in zip(old.outputs, new.outputs):
        move_consumers(old_output, new_output, old_output.consumers())
    for user in old._control_outputs:
        others = [op for op in user.control_inputs if op is not old]
        user._remove_all_control_inputs()
        user._add_control_inputs([*others, new])
    if _ON_TPU in marks:
        _cut_off(old)
    else:
        _skip(graph, old, new)


@contextlib.contextmanager
def _beside(graph: Any, op: Any) -> Iterator[None]:
    outer, context = graph._get_control_flow_context(), op._control_flow_context
    # A host_call's own context is there only to forbid ops like these.
    branching = context and (context.IsCondContext() or context.IsWhileContext())
    graph._set_control_flow_context(context if branching else None)
    with tf.device(op.device):
        yield
    graph._set_control_flow_context(outer)


def _skip(graph: Any, old: Any, new: Any) -> None:
    """Has the old op wait for the new and not run. It cannot be removed, and hooks may fetch it."""
    with _beside(graph, old):
        off = tf.placeholder_with_default(False, [])  # A constant would be folded away.
        never = tf.identity(tf.raw_ops.Switch(data=off, pred=off)[1])
    old._add_control_inputs([new, never.op])


def _cut_off(op: Any) -> None:
    """Takes an op out of the TPU's step, which would wait for it. Nothing there can be fetched."""
    for name in _tpu_marks(op.node_def):
        op._clear_attr(name)
    op._remove_all_control_inputs()
    for position, tensor in enumerate(op.inputs):
        op._update_input(position, tf.placeholder(tensor.dtype))


def _tpu_marks(node: Any) -> dict[str, Any]:
    return {name: node.attr[name] for name in _TPU_MARKS if name in node.attr}


def _rewrite_functions(graph: Any) -> dict[str, str]:
    """Adds a rewritten copy of each function that writes summaries, and returns the new names."""
    untouched = functions_of(graph)
    library = tf.GraphDef()
    renamed: dict[str, str] = {}
    while True:
        found = [
            name
            for name, definition in untouched.items()
            if any(_writes(node, renamed) for node in definition.node_def)
        ]
        if not found:
            break
        for name in found:
            renamed[name] = name + _SUFFIX
            library.library.function.append(untouched.pop(name))
    for definition in library.library.function:
        definition.signature.name += _SUFFIX
        for node in list(definition.node_def):
            node.op = renamed.get(node.op, node.op)
            _rename_calls(node, renamed)
            if node.op in _REPLACED:
                _replace_node(definition, node)
    if renamed:
        tf.import_graph_def(library, name="")
    return renamed


def _writes(node: Any, renamed: dict[str, str]) -> bool:
    called = (function.name for _, function in _calls(node))
    return node.op in _REPLACED or any(name in renamed for name in (node.op, *called))


def _calls(node: Any) -> list[tuple[str, Any]]:
    return [
        (name, function)
        for name, value in node.attr.items()
        for function in ([value.func] if value.HasField("func") else value.list.func)
    ]


def _rename_calls(node: Any, renamed: dict[str, str]) -> set[str]:
    """Returns the attributes that have changed."""
    changing = [(name, function) for name, function in _calls(node) if function.name in renamed]
    for _, function in changing:
        function.name = renamed[function.name]
    return {name for name, _ in changing}


def _replace_node(definition: Any, old: Any) -> None:
    """Replaces a function's node. The last of the new ones takes its name, and so its place."""
    outputs = {"encode": "summary", "time": "ts"}
    given, device, stem = list(old.input), old.device, old.name

    def resolve(name: str) -> str:
        if name[0] == "$":
            return str(given[int(name[1:])])
        return (
            f"^{stem}/{name[1:]}"
            if name[0] == "^"
            else f"{stem}/{name}:{outputs.get(name, 'output')}:0"
        )

    nodes = _stand_in(old)
    for node in nodes:
        controls = (name for name in given if name[0] == "^")
        node.input[:] = list(itertools.chain(map(resolve, node.input), controls))
        node.name, node.device = stem if node is nodes[-1] else f"{stem}/{node.name}", device
        for name, value in _tpu_marks(old).items():
            node.attr[name].CopyFrom(value)
    old.CopyFrom(nodes[-1])
    definition.node_def.extend(nodes[:-1])
