"""Reaches into the private parts of TPUEstimator, tf.data, mesh and the graph."""
