"""The errors that reach users. None is a TensorFlow error, so none makes a session roll back."""

from __future__ import annotations


class CheckpointError(Exception):
    """A checkpoint could not be saved, found or restored. The message gives cause and remedy."""


class WriterConflictError(CheckpointError):
    """Another job has taken over the `model_dir`, so this one must stop writing."""


class SettingError(CheckpointError, ValueError):
    """A setting or path that cannot work. Public as its two bases."""


class StoreError(CheckpointError):
    """A request failed. Unless it is a TransientError, repeating it will not help."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class RetriesExhausted(StoreError):
    """A request kept failing for as long as the RetryPolicy allows."""
