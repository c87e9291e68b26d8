"""Event files that never wait for the bucket."""
