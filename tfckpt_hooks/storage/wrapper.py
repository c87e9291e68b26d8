"""The base of stores that put something around every request to another store."""

from __future__ import annotations

import abc
from typing import Callable, Sequence, TypeVar

from tfckpt_hooks.storage.store import Body, ObjectInfo, Page, Store

T = TypeVar("T")


class StoreWrapper(Store):
    def __init__(self, inner: Store) -> None:
        self._inner = inner

    @abc.abstractmethod
    def _around(self, request: Callable[[], T], changes: str | None = None) -> T:
        """Makes `request`, which changes the name `changes`, if any."""

    def url(self, name: str) -> str:
        return self._inner.url(name)

    def now(self) -> float:
        return self._inner.now()

    def stat(self, name: str) -> ObjectInfo | None:
        return self._around(lambda: self._inner.stat(name))

    def list_page(self, prefix: str, recursive: bool, token: str | None) -> Page:
        return self._around(lambda: self._inner.list_page(prefix, recursive, token))

    def read(self, info: ObjectInfo, start: int, end: int) -> bytes:
        return self._around(lambda: self._inner.read(info, start, end))

    def write(self, name: str, body: Body, if_generation: int) -> ObjectInfo:
        return self._around(lambda: self._inner.write(name, body, if_generation), name)

    def compose(
        self, name: str, sources: Sequence[ObjectInfo], if_generation: int, consume: bool = False
    ) -> ObjectInfo:
        return self._around(
            lambda: self._inner.compose(name, sources, if_generation, consume), name
        )

    def copy(
        self, name: str, source: ObjectInfo, if_generation: int, consume: bool = False
    ) -> ObjectInfo:
        return self._around(lambda: self._inner.copy(name, source, if_generation, consume), name)

    def copy_from(self, name: str, url: str, source: ObjectInfo, if_generation: int) -> ObjectInfo:
        return self._around(lambda: self._inner.copy_from(name, url, source, if_generation), name)

    def remove_empty_folders(self, prefix: str) -> None:
        self._around(lambda: self._inner.remove_empty_folders(prefix))

    def delete(self, name: str, if_generation: int) -> None:
        self._around(lambda: self._inner.delete(name, if_generation), name)

    def close(self) -> None:
        self._inner.close()
