"""Moves a checkpoint's bytes, in parallel parts."""
