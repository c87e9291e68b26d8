"""The record that the emulator keeps of each request."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Request:
    """One request to the emulator.

    `time` is its arrival in Unix seconds. `status` is None if no reply has been sent. The byte
    counts are of bodies. `fault` is the action of the fault that hit it, if one did.
    """

    time: float
    client: str
    operation: str
    bucket: str
    name: str
    status: int | None
    bytes_in: int
    bytes_out: int
    fault: str | None
