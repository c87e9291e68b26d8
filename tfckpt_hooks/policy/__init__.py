"""Decisions made from arguments alone: no I/O, and no clock or randomness of their own."""
