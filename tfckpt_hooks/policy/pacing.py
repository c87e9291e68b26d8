"""How fast to send: the user's limits, and how much of them to use while the bucket pushes back."""

from __future__ import annotations

import dataclasses
import math

from tfckpt_hooks.errors import SettingError
from tfckpt_hooks.policy import units

MIN_PACED_CHUNK = 4096


@dataclasses.dataclass(frozen=True, init=False)
class RateLimit:
    """Limits shared by all of a job's uploads. They tighten on 429 and 503, then recover.

    Args:
        bytes_per_second: A number, text such as "200 MB/s", or None for no limit.
        requests_per_second: Requests of every kind, or None for no limit.
        max_concurrency: Requests in flight; on route "direct", also hosts writing at once.
        connections_per_host: On route "direct", how many pieces each host writes at once.
    """

    bytes_per_second: float | None
    requests_per_second: float | None
    max_concurrency: int
    connections_per_host: int

    def __init__(
        self,
        *,
        bytes_per_second: float | str | None = None,
        requests_per_second: float | str | None = 200,
        max_concurrency: int = 16,
        connections_per_host: int = 8,
    ) -> None:
        if bytes_per_second is not None:
            bytes_per_second = units.parse_byte_rate(bytes_per_second, "RateLimit.bytes_per_second")
        if requests_per_second is not None:
            requests_per_second = units.parse_number(
                requests_per_second, "RateLimit.requests_per_second", per_second=True
            )
        vars(self).update(
            bytes_per_second=bytes_per_second,
            requests_per_second=requests_per_second,
            max_concurrency=units.parse_count(max_concurrency, "RateLimit.max_concurrency", 10_000),
            connections_per_host=units.parse_count(
                connections_per_host, "RateLimit.connections_per_host", 1000
            ),
        )


def unbound_rate_limit(requests_per_second: float | None) -> RateLimit:
    """Returns a RateLimit with every setting given, so that no gin binding fills one in."""
    return RateLimit(
        bytes_per_second=None,
        requests_per_second=requests_per_second,
        max_concurrency=16,
        connections_per_host=8,
    )


def require_progress(limit: RateLimit, deadline: float) -> None:
    """Refuses a limit under which nothing could move before the deadline."""
    for name, least in [("bytes_per_second", MIN_PACED_CHUNK), ("requests_per_second", 1)]:
        rate = getattr(limit, name)
        if rate is not None and rate * deadline < least:
            raise SettingError(
                f"RateLimit.{name}={rate:g} lets nothing through within "
                f"RetryPolicy.deadline={deadline:g}. Raise one of them."
            )


class Schedule:
    """Spreads spending over time, with a small allowance for bursts."""

    _BURST_SECONDS = 0.1

    def __init__(self, per_second: float | None) -> None:
        self._per_second = per_second
        self._paid_until = -math.inf

    def reserve(self, amount: float, now: float, share: float = 1.0) -> float:
        """Books `amount` at `share` of the rate, and returns how long to wait before spending."""
        if self._per_second is None:
            return 0.0
        start = max(self._paid_until, now - self._BURST_SECONDS)
        self._paid_until = start + amount / (self._per_second * share)
        return max(0.0, start - now)


class Congestion:
    """The share of the limits in use: cut by a factor on push-back, regained step by step.

    Cutting on every 503 would let one burst, seen by all connections at once, drive the share to
    its floor, and a steady error rate would hold it there. So it is cut once a second at most.
    """

    _FLOOR = 1 / 16
    _CUT = 0.7
    _GAIN = 0.05

    def __init__(self) -> None:
        self.share = 1.0
        self._last_cut = -math.inf

    def pushed_back(self, now: float) -> None:
        if now - self._last_cut >= 1:
            self._last_cut = now
            self.share = max(self._FLOOR, self.share * self._CUT)

    def succeeded(self) -> None:
        self.share = min(1.0, self.share + self._GAIN)


def part_size(total_bytes: int, concurrency: int, bytes_per_second: float | None = None) -> int:
    """Returns the size of an upload's parts.

    Each connection gets several, so that all finish together and a retry costs little. Under a byte
    limit a part takes at most ten seconds, so that other requests get a turn.
    """
    per_connection = min(total_bytes / 6, 10 * (bytes_per_second or math.inf)) / concurrency
    return min(max(int(per_connection / units.MIB), 1), 64) * units.MIB
