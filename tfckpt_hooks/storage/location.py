"""A `model_dir` as people type it."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import NamedTuple

from tfckpt_hooks.errors import SettingError

_BUCKET = re.compile(r"[a-z0-9]([a-z0-9._-]*[a-z0-9])?")
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*):/")


class Location(NamedTuple):
    bucket: str | None
    path: str  # In a bucket, a prefix that is empty or ends in a slash; else an absolute path.

    def __str__(self) -> str:
        return f"gs://{self.bucket}/{self.path}".rstrip("/") if self.bucket else self.path

    def split(self) -> tuple[Location, str]:
        """Returns the folder above, and the last name. At a root that name is empty."""
        folder, slash, name = self.path.rstrip("/").rpartition("/")
        return Location(self.bucket, folder + slash if self.bucket else folder or "/"), name

    def contains(self, path: Path) -> bool:
        own, inner = (Path(os.path.realpath(one)) for one in (self.path, path))
        return not self.bucket and own in (inner, *inner.parents)


def parse_location(value: str | os.PathLike[str], setting: str = "model_dir") -> Location:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str):
        raise SettingError(f"{setting} must be a str or a path, not {value!r}.")

    def refuse(problem: str) -> SettingError:
        return SettingError(f"{setting}={text!r} {problem}")

    if not text.strip() or re.search(r"[\x00-\x1f\x7f]", text):
        raise refuse("is empty or holds a control character. Give a folder or gs://BUCKET/FOLDER.")
    scheme = _SCHEME.match(text.lstrip())
    if not scheme:
        return Location(None, os.path.abspath(text))
    if text.startswith("file:///"):
        return Location(None, os.path.abspath(text[len("file://") :]))
    if scheme[1].lower() not in ("gs", "gcs"):
        raise refuse("is not supported. Use gs://BUCKET/FOLDER, or a local or mounted folder.")
    bucket, _, prefix = text[len("gs://") :].partition("/")
    if not text.startswith("gs://") or not bucket:
        meant = "gs://" + (text.lstrip()[scheme.end() :].lstrip("/") or "BUCKET/FOLDER")
        raise refuse(f"is not a bucket URL. Write {meant!r}, as a str: pathlib drops a slash.")
    if not _BUCKET.fullmatch(bucket):
        raise refuse("has a bad bucket name. Use a-z and 0-9, with '.', '-' or '_' between.")
    if text != text.encode(errors="replace").decode():
        raise refuse("is not UTF-8, as names in a bucket are. Retype it.")
    if {".", ".."} & set(prefix.split("/")):
        raise refuse("has a '.' or '..' in it, which a bucket takes literally. Write it out.")
    # Inner doubled slashes stay, since TensorFlow too takes them as part of the name. Trailing
    # ones go: given "run//", stock TensorFlow cannot find even the checkpoints it saved itself.
    return Location(bucket, prefix.rstrip("/") + "/" if prefix.strip("/") else "")


def folder_within(model_dir: Location, path: str) -> str | None:
    """Returns `path` as a prefix for the run's object names, or None if it is elsewhere."""
    try:
        root, inner = f"{model_dir}/", f"{parse_location(path)}/"
    except SettingError:
        return None
    return inner[len(root) :] if inner.startswith(root) else None


def require_restorable(location: Location) -> None:
    """Refuses a folder that TensorFlow would misread, since it globs without escaping it.

    `*`, `?` and a lone bracket do no harm, since as patterns they match themselves.
    """
    found = re.search(r"\[.*\]|\\", location.path)
    if found:
        raise SettingError(
            f"model_dir={str(location)!r} holds {found[0]!r}, which TensorFlow reads as a pattern, "
            "so it could not restore from there. Choose a name without brackets or backslashes."
        )
