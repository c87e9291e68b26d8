"""Finds the hosts that have stopped answering.

The session cannot tell: a run that involves a frozen host never returns, and a run for each host
would cost a graph pass each. So each host's gRPC port is greeted, as any HTTP/2 client would.
"""

from __future__ import annotations

import functools
import socket
from typing import Mapping
from urllib.parse import urlsplit

from tfckpt_hooks.runtime.threads import in_background

_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
_WAIT = 3.0


class RollCall:
    """Make it while all hosts are well: one that this machine can never reach is not missed."""

    def __init__(self, addresses: Mapping[str, str]) -> None:
        self._addresses = addresses
        self._first = in_background("roll-call", self._answering)

    def silent_hosts(self) -> list[str]:
        expected, answering = self._first.result(), self._answering()
        return [host for host in expected if host not in answering]

    def _answering(self) -> list[str]:
        calls = {
            host: in_background("roll-call", functools.partial(_answers, address))
            for host, address in self._addresses.items()
        }
        return [host for host, call in calls.items() if call.result()]


def _answers(address: str) -> bool:
    try:
        place = urlsplit(f"//{address}")
        with socket.create_connection((place.hostname, place.port or 0), _WAIT) as connection:
            connection.sendall(_GREETING)
            return bool(connection.recv(4096))
    except (OSError, ValueError):
        return False
