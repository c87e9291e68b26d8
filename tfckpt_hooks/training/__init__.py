"""The side that faces TensorFlow, and the only part of the package that imports it."""
