"""One narrow object-store interface, its two back ends, and retry and pacing as wrappers."""
