"""Time, threads and waiting, all on one clock that a test can replace."""
