"""The stored graph is the one that TensorFlow's own export gives."""

import pytest
import tensorflow.compat.v1 as tf
from google.protobuf.text_format import MessageToString

from tfckpt_hooks.training.patches import global_patches
from tfckpt_hooks.training.patches.graph_export import export_graph

pytestmark = [pytest.mark.tensorflow, pytest.mark.every_stack]


def add_every_kind_of_node():
    with tf.device("/job:worker/task:1"):
        weight = tf.Variable(tf.ones([2, 3]), name="w", use_resource=True)
    tf.get_variable("split", [8], partitioner=tf.fixed_size_partitioner(2), use_resource=False)
    tf.constant([b'a "quoted"\nline', "naïve".encode(), b"\xff\x00"], name="odd.name-1")
    tf.constant([0.1, float("nan"), -float("inf")])
    unknown, partly = tf.placeholder(tf.float32), tf.placeholder(tf.float32, [None, 0])
    with tf.control_dependencies([unknown, tf.no_op()]):
        tf.split(partly, 2)[1] + tf.while_loop(lambda n: n < 3, lambda n: n + 1, [0.0])
    for function in (tf.math.erf, tf.math.lgamma):  # Ops that only a call leads to.
        tf.function(lambda x, f=function: f(x) * weight, autograph=False)(tf.ones([3]))
    tf.data.make_initializable_iterator(tf.data.Dataset.range(3).map(tf.square)).get_next()
    shapes = tf.AttrValue(list={"shape": [tf.TensorShape([2, 3]).as_proto()]})
    tf.identity(weight).op._set_attr("_output_shapes", shapes)
    tf.add_to_collection("notes", "text")


def test_all_three_forms_equal_tensorflows_own():
    global_patches.install()
    with tf.Graph().as_default():
        add_every_kind_of_node()
        saver = tf.train.Saver(sharded=True)
        ours, stock = export_graph(saver), saver.export_meta_graph()
    # As text, since NaN equals nothing.
    assert MessageToString(tf.MetaGraphDef.FromString(ours.meta_graph)) == MessageToString(stock)
    assert MessageToString(tf.GraphDef.FromString(ours.graph_def)) == MessageToString(
        stock.graph_def
    )
    assert ours.text.decode() == MessageToString(stock.graph_def)
