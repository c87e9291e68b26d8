"""The graph as a stock save stores it, without parsing each of its nodes.

Where protobuf is pure Python, TensorFlow's own export takes longer than building the model did. So
it is shown one node of each kind, and the others stay bytes. Few of their attributes differ, and
each that does is turned into text once.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, NamedTuple

import tensorflow.compat.v1 as tf
from google.protobuf import text_format

from tfckpt_hooks.formats.wire import bytes_field, read_fields
from tfckpt_hooks.training.patches.global_patches import handling

_NODE = 1  # Of a GraphDef.
_GRAPH = 2  # Of a MetaGraphDef.
_NAME, _OP, _INPUT, _ATTR = 1, 2, 3, 5  # Of a NodeDef.
_KEY, _VALUE = 1, 2  # Of an attribute.
_SHAPES = b"_output_shapes"


class ExportedGraph(NamedTuple):
    graph_def: bytes
    meta_graph: bytes
    text: bytes


def export_graph(saver: Any) -> ExportedGraph:
    """Returns what `saver.export_meta_graph()` does, serialised, and its graph as text."""
    nodes = _Nodes(tf.get_default_graph())
    with _filtering_the_graph(nodes.take_from):
        meta_graph = saver.export_meta_graph()
    rest = meta_graph.graph_def
    rest.ClearField("node")
    graph_def = b"".join([*nodes.serialized, rest.SerializeToString()])
    text = b"".join([*nodes.texts, text_format.MessageToString(rest).encode()])
    meta_graph.ClearField("graph_def")
    serialized = meta_graph.SerializeToString() + bytes_field(_GRAPH, graph_def)
    return ExportedGraph(graph_def, serialized, text)


class _Nodes:
    """A graph's nodes, each with the shapes of its outputs."""

    def __init__(self, graph: Any) -> None:
        self.serialized: list[bytes] = []
        self.texts: list[bytes] = []
        self._graph = graph
        self._text_of = functools.lru_cache(None)(_text_of)
        self._parts_of = functools.lru_cache(None)(_parts_of)
        self._shapes_entry = functools.lru_cache(None)(_shapes_entry)

    def take_from(self, graph_def: bytes) -> bytes:
        """Returns the graph with only the nodes that tell which ops and functions it uses."""
        self.serialized, self.texts = [], []
        samples, rest = {}, []
        for tag, _, value in read_fields(graph_def):
            if tag == _NODE:
                samples[self._add(value)] = value
            else:
                rest.append(bytes_field(tag, value))
        return b"".join([*(bytes_field(_NODE, node) for node in samples.values()), *rest])

    def _add(self, node: bytes) -> tuple[bytes, bytes | None]:
        """Returns its op, and the function that it calls."""
        fields, attributes = [], {}
        for tag, _, value in read_fields(node):
            if tag == _ATTR:
                attributes[self._parts_of(value)[_KEY]] = value
            else:
                fields.append((tag, value))
        single = dict(fields)
        outputs = self._graph.get_operation_by_name(single[_NAME].decode()).outputs
        if outputs:
            shapes = (None if t.shape.rank is None else tuple(t.shape.as_list()) for t in outputs)
            attributes[_SHAPES] = self._shapes_entry(attributes.get(_SHAPES, b""), *shapes)
            node += bytes_field(_ATTR, attributes[_SHAPES])  # Of two with one key, the last counts.
        self.serialized.append(bytes_field(_NODE, node))
        fields += ((_ATTR, attributes[key]) for key in sorted(attributes))
        lines = (
            # Names need no escaping, and seldom repeat.
            b'  %s: "%s"\n' % (b"name" if tag == _NAME else b"input", value)
            if tag in (_NAME, _INPUT)
            else self._text_of(tag, value)
            for tag, value in sorted(fields, key=lambda field: field[0])
        )
        self.texts.append(b"node {\n%s}\n" % b"".join(lines))
        return single[_OP], attributes.get(b"f")


def _text_of(tag: int, value: bytes) -> bytes:
    text: str = text_format.MessageToString(
        tf.NodeDef.FromString(bytes_field(tag, value)), indent=2
    )
    return text.encode()


def _parts_of(attribute: bytes) -> dict[int, bytes]:
    return {tag: value for tag, _, value in read_fields(attribute)}


def _shapes_entry(present: bytes, *shapes: tuple[int | None, ...] | None) -> bytes:
    value = tf.AttrValue.FromString(_parts_of(present).get(_VALUE, b""))
    value.list.shape.extend([tf.TensorShape(shape).as_proto() for shape in shapes])
    return bytes_field(_KEY, _SHAPES) + bytes_field(_VALUE, value.SerializeToString())


def _filtering_the_graph(
    change: Callable[[bytes], bytes],
) -> contextlib.AbstractContextManager[None]:
    """Passes a graph's bytes through `change` on their way from C++ to this thread's Python."""
    buffers = []

    def fill(stock: Any, c_graph: Any, buffer: Any) -> None:
        buffers.append(buffer)
        stock(c_graph, buffer)

    def read(stock: Any, buffer: Any) -> Any:
        data = stock(buffer)
        return change(data) if any(buffer is ours for ours in buffers) else data

    return handling(TF_GraphToGraphDef=fill, TF_GetBuffer=read)
