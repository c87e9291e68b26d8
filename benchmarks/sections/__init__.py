"""What to measure and how to report it. Each module has `run(bench)`."""
