"""The doctor's checks of this machine."""

from __future__ import annotations

import os
from pathlib import Path

import google_crc32c

from tfckpt_hooks.errors import SettingError
from tfckpt_hooks.operations.results import Check
from tfckpt_hooks.policy.units import format_size
from tfckpt_hooks.policy.versions import release, tensorflow_problem
from tfckpt_hooks.stage.stage import stage_folder
from tfckpt_hooks.storage.disk import Disk
from tfckpt_hooks.storage.location import Location

OK, WARNING, FAILED = "ok", "warning", "failed"
_TENSORFLOW_DISTRIBUTIONS = (
    "tensorflow",
    "tensorflow-cpu",
    "tensorflow-gpu",
    "tensorflow-aarch64",
    "tensorflow-macos",
    "tf-nightly",
)
_TESTED = {"mesh-tensorflow": ("0.1.16", "0.1.21"), "gin-config": ("0.3.0", "0.5.0")}


def installed_version(distribution: str) -> str | None:
    from importlib import metadata  # Slow to import, and seldom needed.

    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def check_packages() -> list[Check]:
    return [_check_tensorflow(), *map(_check_companion, _TESTED), _check_checksums()]


def check_staging(staging_dir: Path, location: Location, step_size: int) -> Check:
    def verdict(status: str, detail: str) -> Check:
        return Check("staging", status, detail)

    remedy = "Set staging_dir (--staging-dir) to a folder on another disk."
    try:
        folder = stage_folder(staging_dir, location)
    except SettingError as error:
        return verdict(FAILED, str(error))
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        return verdict(FAILED, f"{nearest} is not a folder that you can write to. {remedy}")
    free, _ = Disk().space(nearest)
    room = f"{format_size(free)} free for {staging_dir}"
    if not step_size:
        return verdict(OK, room)
    room += f", and a checkpoint takes {format_size(step_size)}"
    if free < step_size:
        return verdict(FAILED, f"{room}. {remedy}")
    if free < 2 * step_size:
        return verdict(WARNING, f"{room}, so an outage will soon pause training. {remedy}")
    return verdict(OK, room)


def _check_tensorflow() -> Check:
    version = next(filter(None, map(installed_version, _TENSORFLOW_DISTRIBUTIONS)), None)
    if version is None:
        return Check("tensorflow", WARNING, "not installed. Training needs it; tfckpt does not.")
    problem = tensorflow_problem(version)
    return Check("tensorflow", FAILED if problem else OK, problem or version)


def _check_companion(distribution: str) -> Check:
    version, (oldest, newest) = installed_version(distribution), _TESTED[distribution]
    if version is None:
        return Check(distribution, OK, "not installed; only T5 needs it")
    if release(oldest) <= release(version) <= release(newest):
        return Check(distribution, OK, version)
    return Check(distribution, WARNING, f"{version} is untested. Prefer {oldest} to {newest}.")


def _check_checksums() -> Check:
    if google_crc32c.implementation == "python":
        detail = "runs in pure Python, far too slowly for checkpoints. Reinstall it from a wheel."
        return Check("google-crc32c", WARNING, detail)
    return Check("google-crc32c", OK, "has its C extension")
