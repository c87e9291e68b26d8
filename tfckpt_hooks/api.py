"""`open_run`: everything that the `tfckpt` command does to a run, for programs."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import os
import weakref
from typing import Any, Callable, Generator, Iterator, Mapping, Sequence, TypeVar, Union

from tfckpt_hooks.errors import CheckpointError, SettingError
from tfckpt_hooks.events import EventLog
from tfckpt_hooks.operations import (
    copy,
    doctor,
    gc,
    listing,
    pins,
    prune,
    push,
    repair,
    status,
    tensors,
    verify,
)
from tfckpt_hooks.operations.export import Export
from tfckpt_hooks.operations.finite import FiniteScan
from tfckpt_hooks.operations.follow import follow
from tfckpt_hooks.operations.push.source import choose
from tfckpt_hooks.operations.results import (
    Check,
    CheckpointInfo,
    ExportResult,
    GcPlan,
    Listing,
    OnProgress,
    PinResult,
    PrunePlan,
    PushResult,
    RepairPlan,
    RunStatus,
    StageInfo,
    TensorInfo,
    Verification,
)
from tfckpt_hooks.operations.takeover import JobGuard
from tfckpt_hooks.policy.pacing import unbound_rate_limit
from tfckpt_hooks.policy.retry import RetryPolicy
from tfckpt_hooks.policy.units import parse_seconds
from tfckpt_hooks.run import integrity
from tfckpt_hooks.run.inventory import Inventory, take_inventory
from tfckpt_hooks.run.reader import RunReader
from tfckpt_hooks.run.scores import add_scores
from tfckpt_hooks.runtime.clock import Clock
from tfckpt_hooks.stage.stage import Stage, parse_staging_dir
from tfckpt_hooks.storage.connection import Connection, connect
from tfckpt_hooks.storage.location import parse_location

Step = Union[int, str, CheckpointInfo]
Plan = TypeVar("Plan", GcPlan, PrunePlan, RepairPlan)
_BUCKET_REQUESTS_PER_SECOND = 1000  # What a new bucket takes in writes; it takes more in reads.


def open_run(
    dir: str | os.PathLike[str],
    *,
    deadline: float | str = 120,
    staging_dir: str | os.PathLike[str] | None = None,
    user_project: str | None = None,
) -> Run:
    """Opens any TensorFlow run, without importing TensorFlow. Nothing is sent yet.

    Args:
        dir: Its `model_dir`: gs://BUCKET/FOLDER or a folder.
        deadline: How long to retry a failing request, in seconds or as text such as "15m".
        staging_dir: The job's, if it set one.
        user_project: The project that pays for a requester-pays bucket.
    """
    return Run(dir, deadline, staging_dir, user_project)


class Run:
    """Made by `open_run`. Every method raises CheckpointError, and none prints.

    A `step` is a checkpoint's number, name or CheckpointInfo. `progress` gets a ProgressUpdate five
    times a second, on another thread, and once more as each activity ends. What would stop a live
    job refuses, unless it may `stop_job`.
    """

    def __init__(
        self,
        dir: str | os.PathLike[str],
        deadline: float | str,
        staging_dir: str | os.PathLike[str] | None,
        user_project: str | None,
    ) -> None:
        self._location = parse_location(dir, "DIR")
        self._deadline = parse_seconds(deadline, "deadline")
        self._staging_dir = parse_staging_dir(staging_dir)
        self._stage_must_exist = staging_dir is not None
        self._user_project = user_project
        self._opened: dict[bool, Connection] = {}
        # Weak, so that leaving a `for` loop ends its hold.
        self._followers: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()
        self._closed = False

    def __enter__(self) -> Run:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Run({self.dir!r})"

    @property
    def dir(self) -> str:
        return str(self._location)

    def close(self) -> None:
        """Cuts whatever is in flight."""
        for follower in list(self._followers):
            with contextlib.suppress(ValueError):  # One on another thread ends with its wait.
                follower.close()
        self._closed = True
        for connection in self._opened.values():
            connection.close()

    def checkpoints(self) -> tuple[CheckpointInfo, ...]:
        """Oldest first, and the state file's own family last. Empty if there are none yet."""
        with _explaining_errors():
            return listing.list_checkpoints(self._connection(), self._reader(integrity.SIZES))

    def listing(self) -> Listing:
        """The checkpoints, the stage on this machine, and whatever is wrong at a glance."""
        with _explaining_errors():
            return listing.list_run(
                self._connection(), self._reader(integrity.SIZES), self._stage()
            )

    def stage(self) -> StageInfo | None:
        """What is staged on this machine. It asks no bucket, so it also answers in an outage."""
        with _explaining_errors():
            stage = self._stage()
            return listing.describe_stage(stage, {}) if stage else None

    def verify(
        self,
        step: Step | None = None,
        *,
        deep: bool = False,
        finite: bool = False,
        progress: OnProgress = None,
    ) -> Verification:
        """Checks every checkpoint and the state file, or one `step`.

        `deep` reads every tensor, and `finite` looks for NaN and infinity in the weights.
        """
        with _explaining_errors():
            reader = self._reader(integrity.EVERY_TENSOR if deep else integrity.CHECKSUMS)
            return verify.verify(self._connection(), reader, _choice(step), deep, finite, progress)

    def pin(self, step: Step) -> PinResult:
        """Keeps it from retention, also that of a job which is running now."""
        with _explaining_errors():
            return pins.pin(
                self._connection().store, self._reader(), self._inventory(), _name(step)
            )

    def unpin(self, step: Step) -> PinResult:
        with _explaining_errors():
            return pins.unpin(self._connection().store, self._inventory(), _name(step))

    def push(
        self,
        source: str | os.PathLike[str],
        step: Step | None = None,
        *,
        stop_job: bool = False,
        progress: OnProgress = None,
    ) -> PushResult:
        """Commits a dead job's stage, or a local folder of checkpoints."""
        with _explaining_errors():
            origin = parse_location(source, "SOURCE")
            guard = functools.partial(self._job_guard, stop_job)
            return push.push(
                self._connection, self._location, origin, _choice(step), guard, progress
            )

    def plan_repair(
        self,
        step: Step | None = None,
        *,
        last_finite: bool = False,
        progress: OnProgress = None,
    ) -> RepairPlan:
        """What it takes to mend the state file, or to roll back to `step`. It changes nothing."""
        with _explaining_errors():
            if last_finite and step is not None:
                raise SettingError("Give either a step (--step) or --last-finite, not both.")
            if last_finite:
                inventory = self._inventory()
                scan = FiniteScan(self._connection(), self._reader(), inventory, progress)
                found = scan.last_finite().prefix
                step = None if found == inventory.latest_prefix else found
            work = repair.Repair(self._connection(), self._reader(), self._stage(), _choice(step))
            return self._guarded(work.plan(progress))

    def plan_gc(self, *, older_than: float | str = "24h") -> GcPlan:
        """What dead saves left, and nobody has touched for that long. It changes nothing."""
        with _explaining_errors():
            seconds = parse_seconds(older_than, "older_than", zero=True)
            self._stage()
            plan = gc.plan_gc(self._connection(), self._inventory(), self._stage, seconds)
            return self._guarded(plan)

    def plan_prune(
        self,
        *,
        keep_last: int | None = None,
        keep_every_steps: int | None = None,
        keep_best: int | None = None,
        metric: str | None = None,
        mode: str | None = None,
    ) -> PrunePlan:
        """What these rules would delete. Those not given are as the run's last job had them."""
        with _explaining_errors():
            reader, given = self._reader(), {"metric": metric, "mode": mode}
            rules = prune.choose_rules(
                reader, keep_last, keep_every_steps=keep_every_steps, keep_best=keep_best, **given
            )
            return self._guarded(
                prune.Prune(self._connection(), reader, self._stage(), rules).plan()
            )

    def score(self, step: Step, scores: Mapping[str, float]) -> Mapping[str, float]:
        """Records scores for `Retention(keep_best)`, and returns all that the checkpoint has."""
        if not (isinstance(scores, Mapping) and scores):
            raise SettingError(f'scores must be a dict such as {{"loss": 1.5}}, not {scores!r}.')
        with _explaining_errors():
            found = self._inventory().require(_name(step))
            if found.is_v1 or not found.has_all_files:
                raise CheckpointError(f"{found.prefix} lacks files or an index. Score a whole one.")
            return add_scores(self._connection().store, self._reader(), found, scores)

    def status(self, *, max_age: float | str | None = None) -> RunStatus:
        """How the run's job is doing. A checkpoint or heartbeat over `max_age` is a problem."""
        with _explaining_errors():
            seconds = math.inf if max_age is None else parse_seconds(max_age, "max_age")
            return status.read_status(self._connection(), self._reader(), self._stage(), seconds)

    def request_save(self, *, wait: bool = False) -> int | None:
        """Has the running job save at its next step. With `wait`, returns the committed step."""
        with _explaining_errors():
            return status.request_save(self._connection(), self._reader(), self._stage(), wait)

    def doctor(self) -> tuple[Check, ...]:
        """Whether a job on this machine could save here. It writes and deletes up to 33 MiB."""
        self._require_open()
        with _explaining_errors():
            return doctor.doctor(self._location, self._connection, self._staging_dir)

    def pull(
        self,
        folder: str | os.PathLike[str],
        step: Step | None = None,
        *,
        all: bool = False,
        stop_job: bool = False,
        progress: OnProgress = None,
    ) -> PushResult:
        """Downloads the latest checkpoint, or `step`, or `all`, to a folder for TensorFlow."""
        if parse_location(folder, "FOLDER").bucket:
            raise SettingError(f"FOLDER must be on this machine. For {folder}, use copy.")
        return self.copy(folder, step, all=all, stop_job=stop_job, progress=progress)

    def copy(
        self,
        dest: str | os.PathLike[str],
        step: Step | None = None,
        *,
        all: bool = False,
        stop_job: bool = False,
        progress: OnProgress = None,
    ) -> PushResult:
        """Like `pull`, but to any run. Between buckets no byte passes through this machine."""
        parse_location(dest, "DEST")
        with _explaining_errors(), Run(dest, self._deadline, None, self._user_project) as other:
            source, guard = self._connection(public=True), other._job_guard(stop_job)
            return copy.copy(source, other._connection(), _choice(step), all, guard, progress)

    def tensors(self, step: Step | None = None, *, all: bool = False) -> tuple[TensorInfo, ...]:
        """Of the latest checkpoint, or of `step`, or of `all`. It reads only the index."""
        with _explaining_errors():
            reader = self._reader(integrity.SIZES, public=True)
            chosen = choose(reader, self._location, _choice(step), all).checkpoints
            return tuple(info for one in chosen for info in tensors.describe(reader, one))

    def export(
        self,
        out: str | os.PathLike[str],
        step: Step | None = None,
        *,
        all: bool = False,
        include: str | Sequence[str] = (),
        exclude: str | Sequence[str] = (),
        slots: bool = True,
        progress: OnProgress = None,
    ) -> ExportResult:
        """Writes the tensors that match those globs to a folder, or to a .safetensors file."""
        with _explaining_errors():
            place, reader = parse_location(out, "OUT"), self._reader(integrity.SIZES, public=True)
            wanted, unwanted = map(tensors.parse_globs, (include, exclude))
            select = functools.partial(
                tensors.select, include=wanted, exclude=unwanted, slots=slots
            )
            chosen = choose(reader, self._location, _choice(step), all)
            return Export(self._connection(public=True), reader, select, progress).write(
                chosen, place
            )

    def follow(self, *, timeout: float | str | None = None) -> Iterator[CheckpointInfo]:
        """Yields the latest checkpoint and then each new one, until none has come for `timeout`.

        A job does not delete the one that you were given last.
        """
        seconds = math.inf if timeout is None else parse_seconds(timeout, "timeout", zero=True)
        connection, reader = self._connection(public=True), self._reader(integrity.SIZES, True)

        def explained() -> Generator[CheckpointInfo, None, None]:
            with _explaining_errors():
                yield from follow(connection, reader, seconds)

        checkpoints = explained()
        self._followers.add(checkpoints)
        return checkpoints

    def _require_open(self) -> None:
        if self._closed:
            raise CheckpointError(f"{self!r} is closed. Use it, and its plans, inside the `with`.")

    def _connection(self, public: bool = False) -> Connection:
        self._require_open()
        if public not in self._opened:
            location, deadline, clock = self._location, self._deadline, Clock()
            # Waits and stalls shrink with the deadline, so that a short one holds several tries.
            # Every setting is given, or gin would fill in a training job's.
            retry = RetryPolicy(
                initial_delay=min(0.5, deadline / 5),
                max_delay=min(30, deadline / 5),
                multiplier=2,
                max_attempts=None,
                deadline=deadline,
                stall_timeout=min(60, max(2, deadline / 4)),
            )
            requests = _BUCKET_REQUESTS_PER_SECOND if location.bucket else None
            rate, events = unbound_rate_limit(requests), EventLog(clock.time)
            self._opened[public] = connect(
                location, retry, rate, self._user_project, clock, events, public=public
            )
        return self._opened[public]

    def _reader(self, depth: int = integrity.CHECKSUMS, public: bool = False) -> RunReader:
        connection = self._connection(public)
        return RunReader(connection.store, connection.open_folder, depth)

    def _inventory(self) -> Inventory:
        return take_inventory(self._reader(), self._location).require_run()

    def _stage(self) -> Stage | None:
        # A typo would read as "nothing is staged", and gc would delete what the stage needs.
        if self._stage_must_exist and not self._staging_dir.is_dir():
            raise SettingError(
                f"staging_dir (--staging-dir) {self._staging_dir} is not a folder. Check the "
                "spelling, or leave it out."
            )
        return listing.find_stage(self._staging_dir, self._location)

    def _job_guard(self, stop_job: bool) -> JobGuard:
        return JobGuard(self._connection(), self._stage(), stop_job)

    def _guarded(self, plan: Plan) -> Plan:
        carry_out: Callable[..., Any] = plan._apply

        def apply(*arguments: Any) -> Any:
            self._require_open()
            with _explaining_errors():
                return self._guarded(carry_out(*arguments))

        return dataclasses.replace(plan, _apply=apply)


def _name(step: Step) -> str:
    return step.name if isinstance(step, CheckpointInfo) else str(step)


def _choice(step: Step | None) -> str | None:
    return None if step is None else _name(step)


@contextlib.contextmanager
def _explaining_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(str(error)) from error
