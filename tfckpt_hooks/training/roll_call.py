"""Finds the hosts that have stopped answering.

The session cannot tell: a run that involves a frozen host never returns, and a run for each host
would cost a graph pass each. So each host's gRPC port is greeted, as any HTTP/2 client would.
"""

from __future__ import annotations

import functools
import socket
from concurrent.futures import Future
from typing import Mapping
from urllib.parse import urlsplit

from tfckpt_hooks.runtime.clock import Clock
from tfckpt_hooks.runtime.threads import ThreadPool

_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
_WAIT = 3.0


class RollCall:
    """Make it while all hosts are well: one that this machine can never reach is not missed."""

    def __init__(self, clock: Clock, addresses: Mapping[str, str]) -> None:
        self._addresses = addresses
        self._pool = ThreadPool(clock, 2 * len(addresses), "roll-call")
        self._first_answers = self._call()

    def silent_hosts(self) -> list[str]:
        before, now = self._pool.results(self._first_answers), self._pool.results(self._call())
        return [host for host, did, does in zip(self._addresses, before, now) if did and not does]

    def _call(self) -> list[Future[bool]]:
        return [self._pool.submit(functools.partial(_answers, a)) for a in self._addresses.values()]


def _answers(address: str) -> bool:
    try:
        place = urlsplit(f"//{address}")
        with socket.create_connection((place.hostname, place.port or 0), _WAIT) as connection:
            connection.sendall(_GREETING)
            return bool(connection.recv(4096))
    except (OSError, ValueError):
        return False
