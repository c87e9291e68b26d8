"""A bucket, a disk and a clock that misbehave on order, and a judge of the promises."""
