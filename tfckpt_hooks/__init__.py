"""Staged, retried and verified checkpoints for TensorFlow Estimator."""
