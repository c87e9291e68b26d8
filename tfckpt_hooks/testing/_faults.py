"""Faults and fault plans, as users write them in Python or JSON."""

from __future__ import annotations

import dataclasses
import json
import os
import re
from pathlib import Path
from typing import Iterable

from tfckpt_hooks.testing._checks import check_choice, check_number

ACTIONS = ("error", "reset", "stall", "trickle", "lose_reply", "flip_byte")
OPERATIONS = ("stat", "list", "read", "write", "compose", "copy", "delete", "bucket")
CLIENTS = ("tensorflow", "http")


@dataclasses.dataclass(frozen=True, init=False)
class Fault:
    """Something that goes wrong, and the requests that it happens to.

    Args:
        action: "error" answers `status`. "reset" drops the connection before acting, and
            "lose_reply" after. "stall" goes mute. "trickle" moves a few bytes a second.
            "flip_byte" corrupts one uploaded byte.
        status: The HTTP status of an "error".
        rate: The probability that a matching request is hit.
        times: The most requests to hit.
        after: How many matching requests to let pass first.
        seconds: How long the fault lasts, from when the plan is set.
        operations: Which of stat, list, read, write, compose, copy, delete and bucket match.
            Empty means all.
        name: A regular expression to search for in the object's name, or in a list's prefix.
        client: "tensorflow" for requests through the proxy tunnel, "http" for the others.
        retry_after: Seconds to put in the Retry-After header of an "error".
    """

    action: str
    status: int
    rate: float
    times: int | None
    after: int
    seconds: float | None
    operations: tuple[str, ...]
    name: str | None
    client: str | None
    retry_after: float | None

    # Written out because dataclasses have no keyword-only fields before Python 3.10.
    def __init__(
        self,
        action: str,
        *,
        status: int = 503,
        rate: float = 1.0,
        times: int | None = None,
        after: int = 0,
        seconds: float | None = None,
        operations: Iterable[str] = (),
        name: str | None = None,
        client: str | None = None,
        retry_after: float | None = None,
    ) -> None:
        vars(self).update(
            action=action,
            status=status,
            rate=rate,
            times=times,
            after=after,
            seconds=seconds,
            operations=(operations,) if isinstance(operations, str) else tuple(operations),
            name=name,
            client=client,
            retry_after=retry_after,
        )
        _check_fault(self)


def _check_fault(fault: Fault) -> None:
    check_choice("action", fault.action, ACTIONS)
    check_number("status", fault.status, 400, 599, whole=True)
    check_number("rate", fault.rate, 0, 1)
    check_number("after", fault.after, 0, whole=True)
    for setting in ("times", "seconds", "retry_after"):
        if getattr(fault, setting) is not None:
            check_number(setting, getattr(fault, setting), 0, whole=setting == "times")
    if fault.client is not None:
        check_choice("client", fault.client, CLIENTS)
    for operation in fault.operations:
        check_choice("each of operations", operation, OPERATIONS)
    if fault.action == "flip_byte" and fault.operations and "write" not in fault.operations:
        raise ValueError("flip_byte only hits uploads, so operations must include write")
    if fault.name is not None:
        if not isinstance(fault.name, str):
            raise ValueError(f"name must be a regular expression as a str; got {fault.name!r}")
        try:
            re.compile(fault.name)
        except re.error as error:
            raise ValueError(f"name {fault.name!r} is no regular expression: {error}") from None


@dataclasses.dataclass(frozen=True, init=False)
class FaultPlan:
    """How the emulator misbehaves. The first fault that hits a request wins.

    Args:
        faults: The faults, in order.
        latency: Seconds added to every request.
        bytes_per_second: The speed of each connection, for bodies in both directions.
        seed: Seeds the draws for faults with a `rate` below 1.
    """

    faults: tuple[Fault, ...]
    latency: float
    bytes_per_second: float | None
    seed: int

    def __init__(
        self,
        *faults: Fault,
        latency: float = 0.0,
        bytes_per_second: float | None = None,
        seed: int = 0,
    ) -> None:
        for fault in faults:
            if not isinstance(fault, Fault):
                raise TypeError(f"each positional argument must be a Fault; got {fault!r}")
        check_number("latency", latency, 0)
        check_number("seed", seed, 0, whole=True)
        if bytes_per_second is not None:
            check_number("bytes_per_second", bytes_per_second, 1)
        vars(self).update(
            faults=faults, latency=latency, bytes_per_second=bytes_per_second, seed=seed
        )


def plan_to_json(plan: FaultPlan) -> bytes:
    return json.dumps(dataclasses.asdict(plan)).encode()


def plan_from_json(text: bytes) -> FaultPlan:
    settings = json.loads(text)
    if not isinstance(settings, dict):
        raise ValueError('expected an object such as {"faults": [{"action": "error"}]}')
    try:
        faults = [Fault(**fault) for fault in settings.pop("faults", ())]
        return FaultPlan(*faults, **settings)
    except TypeError as error:
        raise ValueError(str(error)) from None


def load_plan(path: str | os.PathLike[str]) -> FaultPlan:
    """Reads a plan from a JSON file. Raises OSError or ValueError."""
    try:
        return plan_from_json(Path(path).read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not a fault plan: {error}") from None
