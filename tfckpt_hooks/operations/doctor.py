"""Whether a job on this machine could save to a run."""

from __future__ import annotations

import contextlib
import functools
import os
from pathlib import Path
from typing import Callable, Iterator

import google_crc32c

from tfckpt_hooks.errors import CheckpointError, SettingError, StoreError
from tfckpt_hooks.formats import names
from tfckpt_hooks.operations.results import Check
from tfckpt_hooks.operations.trial_requests import TrialRequests
from tfckpt_hooks.policy.room import room_left
from tfckpt_hooks.policy.units import MIB, count, format_seconds, format_size
from tfckpt_hooks.policy.versions import release, tensorflow_problem
from tfckpt_hooks.run.inventory import take_inventory
from tfckpt_hooks.run.reader import RunReader
from tfckpt_hooks.run.small_objects import new_id
from tfckpt_hooks.stage.stage import stage_folder
from tfckpt_hooks.storage.connection import Connection
from tfckpt_hooks.storage.disk import Disk
from tfckpt_hooks.storage.location import Location, require_restorable
from tfckpt_hooks.storage.store import ABSENT, Body, delete_all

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
_FIRST_BYTES = MIB // 2
_STREAMS, _STREAM_BYTES = 8, 4 * MIB
_SLOW_SECONDS = 1.0  # If the first write takes longer, the larger trial would take too long.
_SETTLE_LIMIT = 5.0
_MOUNTS = Path("/proc/self/mountinfo")
_IN_MEMORY = ("tmpfs", "ramfs")


def doctor(
    location: Location, connect: Callable[[], Connection], staging_dir: Path
) -> tuple[Check, ...]:
    require_restorable(location)
    storage_checks, size = _check_storage(location, connect)
    packages = [_check_tensorflow(), *map(_check_companion, _TESTED), _check_checksums()]
    return (*packages, *storage_checks, _check_staging(staging_dir, location, size))


def _check_storage(
    location: Location, connect: Callable[[], Connection]
) -> tuple[list[Check], int]:
    """Checks the run's store, and also returns the size of the newest checkpoint, or 0."""
    connection = None
    try:
        connection = connect()
        inventory = take_inventory(RunReader(connection.store), location)
    except CheckpointError as error:
        refused = isinstance(error, StoreError) and (connection is None or error.status == 401)
        return [Check("credentials" if refused else "list", FAILED, str(error))], 0
    checks = [Check("credentials", OK, _credentials_in_use())] if location.bucket else []
    found = [checkpoint for checkpoint in inventory.checkpoints if checkpoint.has_all_files]
    size = found[-1].size if found else 0
    if found:
        checks.append(Check("list", OK, f"{count(len(found), 'checkpoint')} in {location}"))
    else:
        detail = f"{location} holds no checkpoints. For a new run that is as it should be."
        checks.append(Check("list", WARNING, detail))
    return [*checks, *_check_writing(connection, size)], size


def _credentials_in_use() -> str:
    if os.environ.get("STORAGE_EMULATOR_HOST"):
        return "none needed: STORAGE_EMULATOR_HOST points at an emulator"
    if os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
        return "those of GOOGLE_APPLICATION_CREDENTIALS are accepted"
    return "the application default credentials are accepted"


def installed_version(distribution: str) -> str | None:
    from importlib import metadata  # Slow to import, and seldom needed.

    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def installed_tensorflow() -> str | None:
    return next(filter(None, map(installed_version, _TENSORFLOW_DISTRIBUTIONS)), None)


def _check_staging(staging_dir: Path, location: Location, step_size: int) -> Check:
    remedy = "Set staging_dir (--staging-dir) to a folder on another disk."
    try:
        folder = stage_folder(staging_dir, location)
    except SettingError as error:
        return Check("staging", FAILED, str(error))
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        return Check(
            "staging", FAILED, f"{nearest} is not a folder that you can write to. {remedy}"
        )
    free = max(0, room_left(None, 0, *Disk().space(nearest)))
    room = f"{format_size(free)} of room for {staging_dir}"
    if step_size:
        room += f", and a checkpoint takes {format_size(step_size)}"
    if free < max(1, step_size) and not location.bucket:
        return Check("staging", FAILED, f"{room}. {remedy}")
    warnings = []
    if free < max(1, step_size):
        warnings.append(
            "Checkpoints go straight to the bucket, so an outage pauses training at the next save."
        )
    elif free < 2 * step_size:
        warnings.append("An outage will soon pause training.")
    if _file_system_of(nearest) in _IN_MEMORY:
        warnings.append("It is in memory, which training needs too, and a reboot empties it.")
    if warnings:
        return Check("staging", WARNING, " ".join([f"{room}.", *warnings, remedy]))
    return Check("staging", OK, room)


def _file_system_of(path: Path) -> str | None:
    """Returns its type, such as "ext4". Only Linux tells."""
    if not _MOUNTS.exists():
        return None
    device = path.stat().st_dev
    for fields in map(bytes.split, _MOUNTS.read_bytes().splitlines()):
        if fields[2] == b"%d:%d" % (os.major(device), os.minor(device)):
            return os.fsdecode(fields[fields.index(b"-") + 1])
    return None


def _check_tensorflow() -> Check:
    version = installed_tensorflow()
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


def _check_writing(connection: Connection, step_size: int) -> list[Check]:
    """Tries each kind of request, up to the first failure, since the later ones build on it."""
    scratch = f"{names.TEMP}doctor-{new_id(connection.rng)}/"
    checks, trying = [], "delete"
    with _leaving_no_folders(connection):
        try:
            for trying, trial in TrialRequests(connection.store, scratch).by_name().items():
                warning = trial()
                checks.append(Check(trying, WARNING if warning else OK, warning or "works"))
            trying = "speed"
            speed = _measure_speed(connection, scratch)
            checks.append(Check(trying, OK, _describe_speed(speed, step_size)))
        except StoreError as error:
            checks.append(Check(trying, FAILED, str(error)))
        finally:
            if trying != "delete":
                checks += _clean_up(connection, scratch)
    return checks


def _measure_speed(connection: Connection, scratch: str) -> float:
    def seconds_for(streams: int, size: int) -> float:
        body, started = Body.of_bytes(os.urandom(size)), connection.clock.monotonic()
        connection.pool.run_all(
            functools.partial(connection.store.write, f"{scratch}{stream}-{size}", body, ABSENT)
            for stream in range(streams)
        )
        return connection.clock.monotonic() - started

    seconds = seconds_for(1, _FIRST_BYTES)
    if seconds > _SLOW_SECONDS:
        return _FIRST_BYTES / seconds
    return _STREAMS * _STREAM_BYTES / seconds_for(_STREAMS, _STREAM_BYTES)


def _describe_speed(speed: float, step_size: int) -> str:
    detail = f"{format_size(speed)}/s up, in a short trial"
    if step_size:
        detail += f"; about {format_seconds(step_size / speed)} for a checkpoint"
    return detail


def _clean_up(connection: Connection, scratch: str) -> list[Check]:
    connection.pool.wait_until_idle(_SETTLE_LIMIT)  # After Ctrl-C, writes may still be under way.
    try:
        delete_all(connection.store, connection.pool, connection.store.list(scratch))
        connection.store.remove_empty_folders(names.TEMP)
    except StoreError as error:
        return [Check("clean-up", FAILED, f"{error}. `tfckpt gc` removes {scratch} later.")]
    return []


@contextlib.contextmanager
def _leaving_no_folders(connection: Connection) -> Iterator[None]:
    """Removes the folders and the lock that a store in a folder makes at its first change."""
    if connection.location.bucket:
        yield
        return
    ours = Path(connection.location.path, names.OURS)
    temp = Path(connection.location.path, names.TEMP)
    created = [path for path in (temp, *temp.parents) if not os.path.lexists(path)]
    try:
        yield
    finally:
        with contextlib.suppress(OSError):  # Stops at a folder that someone else has begun to use.
            for folder in filter(os.path.isdir, created):
                if folder == ours and os.listdir(ours) == ["lock"]:
                    (ours / "lock").unlink()
                folder.rmdir()
