"""Has TPUEstimator build its real TPU graph, write it to the file $GRAPH_FILE, and exit."""

import os
from pathlib import Path

import tensorflow.compat.v1 as tf

from tests.training.pod import pretend_topology  # noqa: F401


def write_graph_and_exit(*_, **__):
    graph = tf.get_default_graph().as_graph_def()
    Path(os.environ["GRAPH_FILE"]).write_bytes(graph.SerializeToString())
    os._exit(0)


tf.train.SessionManager.prepare_session = write_graph_and_exit
