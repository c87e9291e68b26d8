"""The errors that reach users. None is a TensorFlow error, so none makes a session roll back."""

from __future__ import annotations

import sys
from typing import Any, Callable

REFUSED_STATUS = 78  # EX_CONFIG.


def escape(text: str) -> str:
    """Spells out control characters, so that text from a bucket cannot steer a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


class CheckpointError(Exception):
    """A checkpoint could not be saved, found or restored. The message gives cause and remedy."""

    def __str__(self) -> str:
        return escape(super().__str__())


class WriterConflictError(CheckpointError):
    """Another job has taken over the `model_dir`, so this one must stop writing."""


class SettingError(CheckpointError, ValueError):
    """A setting or path that cannot work. Public as its two bases.

    A program that dies of it exits with REFUSED_STATUS. It may have no heartbeat yet, so nothing
    else could tell `tfckpt run` on another machine that a restart would not help.
    """

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        if not isinstance(sys.excepthook, _ExitIfRefused):
            sys.excepthook = _ExitIfRefused(sys.excepthook)


class _ExitIfRefused:
    def __init__(self, show: Callable[..., object]) -> None:
        self._show = show

    def __call__(self, kind: type[BaseException], *details: Any) -> None:
        self._show(kind, *details)
        if issubclass(kind, SettingError) and not (hasattr(sys, "ps1") or sys.flags.inspect):
            raise SystemExit(REFUSED_STATUS)


class NewerFormat(CheckpointError):
    """A later release wrote the record, so it must be neither trusted nor replaced."""


class StoreError(CheckpointError):
    """A request failed. Unless it is a TransientError, repeating it will not help."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class RetriesExhausted(StoreError):
    """A request kept failing for as long as the RetryPolicy allows."""


class NotFound(StoreError):
    """The object, in the generation asked for, is not there."""


class PreconditionFailed(StoreError):
    """The name does not hold the generation that the change was conditional on."""


class Forbidden(StoreError):
    """A permission is missing. That may pass, since a change to IAM takes minutes to settle."""


class TransientError(StoreError):
    """The request may have taken effect, may yet, or may not. It is safe to repeat."""

    def __init__(self, message: str, status: int | None = None, retry_after: float | None = None):
        super().__init__(message, status)
        self.retry_after = retry_after


class SourceError(CheckpointError):
    """The local file that a body comes from cannot be read, or is not as it was."""
