"""Every reach into the private parts of TensorFlow, mesh and gin. See docs/architecture.md."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator

_MISSING = object()


@contextlib.contextmanager
def overriding(target: object, name: str, value: object) -> Iterator[None]:
    previous = vars(target).get(name, _MISSING)
    setattr(target, name, value)
    try:
        yield
    finally:
        if previous is _MISSING:
            delattr(target, name)
        else:
            setattr(target, name, previous)


def named(objects: list[Any], class_name: str) -> list[Any]:
    """Like isinstance, for classes of packages that may not be installed."""
    return [o for o in objects if any(c.__name__ == class_name for c in type(o).__mro__)]
