"""Benchmarks, run by scripts/bench. Not shipped."""
