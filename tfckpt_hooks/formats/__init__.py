"""Readers and writers for the bytes and names that TensorFlow stores."""
