"""Every reach into the private parts of TensorFlow, mesh and gin. See docs/architecture.md."""

from __future__ import annotations

import contextlib
import inspect
import traceback
from typing import Any, Iterator

_MISSING = object()


@contextlib.contextmanager
def overriding(target: object, name: str, value: object) -> Iterator[None]:
    """Sets an attribute of one job's own object for a while. For globals, see `global_patches`."""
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
    """Returns the instances of a class whose package may not be installed."""
    return [o for o in objects if any(c.__name__ == class_name for c in type(o).__mro__)]


def running_calls(class_name: str | None, function: str) -> Iterator[dict[str, Any]]:
    """Yields the locals of this thread's calls of that method or function, innermost first."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name != function:
            continue
        if class_name is None or named([frame.f_locals.get("self")], class_name):
            yield frame.f_locals
