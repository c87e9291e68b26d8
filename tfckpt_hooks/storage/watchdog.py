"""Cuts HTTP connections that have stopped moving.

A socket timeout is not enough: it restarts with every byte, so a reply that trickles can hold a
request for ever. Only shutting the socket down from another thread ends that.
"""

from __future__ import annotations

import contextlib
import math
import socket
import ssl
import threading
import time
from typing import Any, Iterable, Iterator

import requests.adapters
import urllib3

from tfckpt_hooks.storage.store import Chunk

_current = threading.local()


class Watch:
    """One request's time limit."""

    def __init__(self, limit: float) -> None:
        self._limit = limit
        self.due = time.monotonic() + limit
        self.socket: socket.socket | None = None
        self.was_cut = False
        self.abandoned = False  # To be cut as soon as it has a socket.

    def feed(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        """Yields the chunks, and gives each the full limit. Time spent producing one is free."""
        self.due = math.inf
        for chunk in chunks:
            self.due = time.monotonic() + self._limit
            yield chunk
            self.due = math.inf
        self.due = time.monotonic() + self._limit

    def cut(self) -> None:
        if self.socket is not None:
            self.was_cut = True
            with contextlib.suppress(OSError):
                # The plain method, since an SSL socket's own is unsafe from another thread.
                socket.socket.shutdown(self.socket, socket.SHUT_RDWR)


class Watchdog:
    """Watches requests made through a WatchedAdapter. Its thread lives only while there are any."""

    def __init__(self, stall_timeout: float) -> None:
        self._interval = min(0.25, stall_timeout / 4)
        self._lock = threading.Condition()
        self._watches: set[Watch] = set()
        self._thread: threading.Thread | None = None

    @contextlib.contextmanager
    def watching(self, watch: Watch) -> Iterator[None]:
        with self._lock:
            self._watches.add(watch)
            if self._thread is None:
                thread = threading.Thread(target=self._patrol, name="tfckpt-watchdog", daemon=True)
                thread.start()
                self._thread = thread
        _current.watch = watch
        try:
            yield
        finally:
            _current.watch = None
            with self._lock:
                self._watches.remove(watch)

    def cut_all(self) -> None:
        """Cuts every request, and ends the thread, unless one is slow to notice."""
        with self._lock:
            for watch in self._watches:
                watch.abandoned = True
                watch.cut()
            thread = self._thread
            self._lock.notify_all()
        if thread:
            thread.join(4 * self._interval)

    def _patrol(self) -> None:
        with self._lock:
            while self._watches:
                for watch in self._watches:
                    if watch.abandoned or time.monotonic() > watch.due:
                        watch.cut()
                self._lock.wait(self._interval)
            self._thread = None


def _watched_pool(pool_class: Any) -> type:
    """Makes a pool class whose connections show their socket to the current thread's Watch."""
    base = pool_class.ConnectionCls

    def expose(connection: Any) -> None:
        if getattr(_current, "watch", None):
            # pyOpenSSL, and TLS through a TLS proxy, wrap the socket in an object of their own.
            _current.watch.socket = getattr(connection.sock, "socket", connection.sock)

    def send(connection: Any, data: bytes) -> None:
        expose(connection)
        base.send(connection, data)
        expose(connection)  # The first send is what opens the socket.

    connection_class = type(base.__name__, (base,), {"send": send})
    return type(pool_class.__name__, (pool_class,), {"ConnectionCls": connection_class})


_POOLS = {
    "http": _watched_pool(urllib3.HTTPConnectionPool),
    "https": _watched_pool(urllib3.HTTPSConnectionPool),
}


class WatchedAdapter(requests.adapters.HTTPAdapter):
    def __init__(self, connections: int, tls: ssl.SSLContext | None = None) -> None:
        self._tls: dict[str, Any] = {"ssl_context": tls} if tls else {}
        super().__init__(pool_maxsize=connections)

    def init_poolmanager(self, *args: Any, **kwargs: Any) -> None:
        kwargs.update(self._tls)
        super().init_poolmanager(*args, **kwargs)
        self.poolmanager.pool_classes_by_scheme = _POOLS

    def proxy_manager_for(self, proxy: str, **kwargs: Any) -> Any:
        manager = super().proxy_manager_for(proxy, **kwargs, **self._tls)
        if isinstance(manager, urllib3.ProxyManager):  # A SOCKS manager needs its own pools.
            manager.pool_classes_by_scheme = _POOLS
        return manager

    def close(self) -> None:
        # urllib3 2 leaves this to the garbage collector, which any kept error holds off.
        for manager in (self.poolmanager, *self.proxy_manager.values()):
            for key in manager.pools.keys():  # noqa: SIM118 (it refuses plain iteration)
                with contextlib.suppress(KeyError):
                    manager.pools[key].close()
        super().close()
