"""Adds the ops of which we need some for every variable, in a fraction of the usual time.

TensorFlow's Python wrappers infer each op's attributes and check them through protobuf, which its
C++ side then does again. They also record a stack trace.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.python.client import pywrap_tf_session as c_api


def add_op(kind: str, *inputs: Any, **attributes: Any) -> Any:
    """Returns the new op's first output. It heeds the caller's device and control dependencies.

    An input is a tensor or a list of them. An attribute is a dtype, a bool, or a shape, which is a
    tuple or None. Those that follow from the inputs are left out. Not for use in a cond or a loop.
    """
    graph = tf.get_default_graph()
    handle = graph._c_graph  # Later releases guard it.
    with handle.get() if hasattr(handle, "get") else contextlib.nullcontext(handle) as c_graph:
        draft = c_api.TF_NewOperation(c_graph, kind, graph.unique_name(kind))
    for one in inputs:
        if isinstance(one, list):
            c_api.TF_AddInputList(draft, [tensor._as_tf_output() for tensor in one])
        else:
            c_api.TF_AddInput(draft, one._as_tf_output())
    for awaited in graph._control_dependencies_for_inputs(()):
        c_api.TF_AddControlInput(draft, awaited._c_op)
    for name, value in attributes.items():
        c_api.TF_SetAttrValueProto(draft, name, _serialize(value))
    return graph._create_op_from_tf_operation(c_api.TF_FinishOperation(draft)).outputs[0]


@functools.lru_cache(1024, typed=True)
def _serialize(value: Any) -> Any:
    if isinstance(value, tf.DType):
        return tf.AttrValue(type=value.as_datatype_enum).SerializeToString()
    if isinstance(value, bool):
        return tf.AttrValue(b=value).SerializeToString()
    return tf.AttrValue(shape=tf.TensorShape(value).as_proto()).SerializeToString()
