"""The `tfckpt` command. It never imports TensorFlow."""
