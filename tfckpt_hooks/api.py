"""`open_run`: everything that the `tfckpt` command does to a run, for programs."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import os
import weakref
from dataclasses import replace
from typing import Any, Callable, Generator, Iterator, Mapping, Sequence, TypeVar, Union, cast

from tfckpt_hooks.errors import CheckpointError, SettingError, StoreError
from tfckpt_hooks.events import logger
from tfckpt_hooks.operations import (
    copy,
    doctor,
    export,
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
from tfckpt_hooks.operations.best import find_best
from tfckpt_hooks.operations.finite import FiniteScan
from tfckpt_hooks.operations.follow import follow
from tfckpt_hooks.operations.lookout import Lookout
from tfckpt_hooks.operations.push.source import choose, less_the_damaged
from tfckpt_hooks.operations.push.stage import push_stage
from tfckpt_hooks.operations.report import RunReport, report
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
from tfckpt_hooks.policy.units import parse_count, parse_seconds
from tfckpt_hooks.run import integrity
from tfckpt_hooks.run.inventory import NoRunError, RunView, checkpoint_at, take_inventory
from tfckpt_hooks.run.reader import RunReader, reader_of
from tfckpt_hooks.run.scores import add_scores
from tfckpt_hooks.stage.stage import Stage, parse_staging_dir
from tfckpt_hooks.storage.connection import Connection, connect
from tfckpt_hooks.storage.location import Location, parse_location

Step = Union[int, str, CheckpointInfo]
Plan = TypeVar("Plan", GcPlan, PrunePlan, RepairPlan)
Method = TypeVar("Method", bound=Callable[..., Any])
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
        dir: Its `model_dir`: gs://BUCKET/FOLDER or a folder. To read one checkpoint, also its path.
        deadline: How long to retry a failing request, in seconds or as text such as "15m".
        staging_dir: The job's, if it set one.
        user_project: The project that pays for a requester-pays bucket.
    """
    return Run(dir, deadline, staging_dir, user_project)


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    """Raises the disk's errors as CheckpointError. It also serves as a decorator."""
    try:
        yield
    except OSError as error:
        raise CheckpointError(str(error)) from error


def _taking_a_checkpoints_path(method: Method) -> Method:
    """Has a method take a `dir` that is a checkpoint's path for its folder and its `step`."""

    @functools.wraps(method)
    def call(run: Run, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(run, *args, **kwargs)
        except NoRunError:
            found = run._as_checkpoint()
            if found is None:
                raise
        given = inspect.signature(method).bind(run, *args, **kwargs).arguments
        if given.get("step") is not None or given.get("all"):
            raise SettingError(
                f"{run.dir} is one checkpoint. For --step or --all, give {found[0]}."
            )
        with run._open(found[0]) as folder:
            return method(**{**given, "self": folder, "step": found[1]})

    return cast(Method, _explained()(call))


class Run:
    """An open run. Every method raises CheckpointError, and none prints.

    A `step` is a checkpoint's number, name or CheckpointInfo, or "best". `progress` gets a
    ProgressUpdate five times a second, on another thread, and once more as each activity ends.
    What would stop a live job refuses, unless it may `stop_job`.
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
        """Closes the run, and cuts whatever is in flight."""
        for follower in list(self._followers):
            with contextlib.suppress(ValueError):  # One on another thread ends with its wait.
                follower.close()
        self._closed = True
        for connection in self._opened.values():
            connection.close()

    @_explained()
    def checkpoints(self) -> tuple[CheckpointInfo, ...]:
        """Returns the checkpoints, if any: oldest first, and the state file's own family last."""
        view = take_inventory(self._reader(integrity.SIZES), self._location)
        found = listing.describe(view, self._public().pool, view.latest())
        one = None if found else self._list_as_checkpoint()
        return one.checkpoints if one else found

    @_explained()
    def listing(self) -> Listing:
        """Returns the checkpoints, the stage on this machine, and whatever is wrong at a glance."""
        try:
            view = take_inventory(self._reader(integrity.SIZES), self._location)
            return listing.list_run(view, self._public().pool, self._stage())
        except NoRunError:
            one = self._list_as_checkpoint()
            if one is None:
                raise
            return one

    @_explained()
    def best(self, *, metric: str | None = None, mode: str | None = None) -> CheckpointInfo:
        """Returns the best checkpoint: by the last job's Retention, or by `metric` and `mode`."""
        view, pool = self._view(), self._public().pool
        prefix = find_best(view, pool, metric, mode).prefix
        return next(c for c in listing.describe(view, pool, view.latest()) if c.name == prefix)

    @_explained()
    def stage(self) -> StageInfo | None:
        """Returns what is staged on this machine. It asks no bucket, so it answers in an outage."""
        stage = self._stage()
        return listing.describe_stage(stage, {}) if stage else None

    @_taking_a_checkpoints_path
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
        return verify.verify(self._public(), self._choice(step), deep, finite, progress)

    @_explained()
    def pin(self, step: Step) -> PinResult:
        """Keeps a checkpoint from retention, also that of a job which is running now."""
        return pins.pin(self._connection().store, self._view(), self._name(step))

    @_explained()
    def unpin(self, step: Step) -> PinResult:
        """Lets retention delete a checkpoint again."""
        return pins.unpin(self._connection().store, self._view(), self._name(step))

    @_explained()
    def push(
        self,
        source: str | os.PathLike[str],
        step: Step | None = None,
        *,
        stop_job: bool = False,
        progress: OnProgress = None,
    ) -> PushResult:
        """Commits a dead job's stage, or a local folder of checkpoints."""
        origin = parse_location(source, "SOURCE")
        if origin.bucket:
            raise SettingError(f"SOURCE must be on this machine, not {origin}. DIR comes second.")
        if step is None and not os.path.isdir(origin.path):
            origin, step = self._open(source)._as_checkpoint() or (origin, None)
        with self._open(origin) as other:
            choice = other._choice(step)
            stage = push.find_pushed_stage(origin, self._location, choice)
            connection, guard = self._connection(), self._job_guard(stop_job)
            if stage:
                return push_stage(connection, stage, guard, progress)
            return push.push_folder(other._public(), connection, choice, guard, progress)

    @_explained()
    def plan_repair(
        self,
        step: Step | None = None,
        *,
        last_finite: bool = False,
        progress: OnProgress = None,
    ) -> RepairPlan:
        """Plans how to mend the state file, or to roll back to `step`. It changes nothing."""
        if last_finite and step is not None:
            raise SettingError("Give either a step (--step) or --last-finite, not both.")
        if last_finite:
            view = self._view()
            found = FiniteScan(self._public(), view, progress).last_finite().prefix
            step = None if found == view.latest_prefix else found
        work = repair.Repair(self._public(), self._stage(), self._choice(step))
        return self._guarded(work.plan(progress))

    @_explained()
    def plan_gc(self, *, older_than: float | str = "24h") -> GcPlan:
        """Plans to delete what dead saves left, and nobody has touched for that long."""
        seconds = parse_seconds(older_than, "older_than", zero=True)
        return self._guarded(gc.plan_gc(self._public(), self._view(), self._stage, seconds))

    @_explained()
    def plan_prune(
        self,
        *,
        keep_last: int | None = None,
        keep_every_steps: int | None = None,
        keep_best: int | None = None,
        metric: str | None = None,
        mode: str | None = None,
    ) -> PrunePlan:
        """Plans to delete what these rules do not keep. Those not given are the last job's."""
        given = {"keep_every_steps": keep_every_steps, "keep_best": keep_best}
        work = prune.Prune(
            self._public(), self._stage(), keep_last, **given, metric=metric, mode=mode
        )
        return self._guarded(work.plan())

    @_explained()
    def score(self, step: Step, scores: Mapping[str, float]) -> Mapping[str, float]:
        """Records scores for `Retention(keep_best)`, and returns all that the checkpoint has."""
        if not (isinstance(scores, Mapping) and scores):
            raise SettingError(f'scores must be a dict such as {{"loss": 1.5}}, not {scores!r}.')
        found = self._view().require(self._name(step))
        if not (found.index_file and found.has_all_files):
            raise CheckpointError(f"{found.prefix} lacks files or an index. Score a whole one.")
        return add_scores(self._connection().store, self._reader(), found, scores)

    @_explained()
    def status(
        self,
        *,
        max_age: float | str | None = None,
        expect_running: bool = False,
        max_steps_at_risk: int | None = None,
        hang_timeout: float | str | None = None,
    ) -> RunStatus:
        """Tells how the job is doing. A finished run has no problems.

        Args:
            max_age: An older checkpoint or heartbeat is a problem.
            expect_running: It is a problem if no job is running.
            max_steps_at_risk: More steps since the last commit are a problem.
            hang_timeout: A step that takes this long has stalled. By default the job learns it.
        """
        most = max_steps_at_risk
        alerts = status.Alerts(
            math.inf if max_age is None else parse_seconds(max_age, "max_age"),
            expect_running,
            math.inf if most is None else parse_count(most, "max_steps_at_risk", zero=True),
            None if hang_timeout is None else parse_seconds(hang_timeout, "hang_timeout"),
        )
        return status.read_status(self._public(), self._reader(), self._stage(), alerts)

    @_explained()
    def report(self) -> RunReport:
        """Tells where the run's time went, across all of its jobs."""
        return report(self._public())

    @_explained()
    def request_save(self, *, wait: bool = False) -> int | None:
        """Has the running job save at its next step. With `wait`, returns the committed step."""
        return status.request_save(self._connection(), self._reader(), self._stage(), wait)

    @_explained()
    def doctor(self) -> tuple[Check, ...]:
        """Checks that a job on this machine could save here. It writes and deletes up to 33 MiB."""
        self._require_open()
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

    @_taking_a_checkpoints_path
    def copy(
        self,
        dest: str | os.PathLike[str],
        step: Step | None = None,
        *,
        all: bool = False,
        stop_job: bool = False,
        progress: OnProgress = None,
    ) -> PushResult:
        """Copies what `pull` would, to any run. Between buckets no byte passes through here."""
        parse_location(dest, "DEST")
        with self._open(dest) as other:
            source, guard = self._public(), other._job_guard(stop_job)
            return copy.copy(source, other._connection(), self._choice(step), all, guard, progress)

    @_taking_a_checkpoints_path
    def tensors(self, step: Step | None = None, *, all: bool = False) -> tuple[TensorInfo, ...]:
        """Lists the tensors of the latest checkpoint, `step` or `all`, from the index alone."""
        reader = self._reader(integrity.SIZES)
        chosen = choose(reader, self._location, self._choice(step), all)
        chosen = less_the_damaged(self._public(), reader, chosen)
        for problem in chosen.problems:
            logger.warning("%s", problem)
        return tuple(info for one in chosen.checkpoints for info in tensors.describe(reader, one))

    @_taking_a_checkpoints_path
    def export(
        self,
        out: str | os.PathLike[str],
        step: Step | None = None,
        *,
        all: bool = False,
        include: str | Sequence[str] = (),
        exclude: str | Sequence[str] = (),
        slots: bool = True,
        format: str | None = None,
        vocabulary: str | os.PathLike[str] | None = None,
        dtype: str | None = None,
        progress: OnProgress = None,
    ) -> ExportResult:
        """Writes the tensors that match those globs to a folder, or to a .safetensors file.

        With `format="huggingface"` it writes a T5 for transformers, whose tokenizer comes from the
        SentencePiece model `vocabulary`. `dtype` casts the floating-point weights.
        """
        place, selection = parse_location(out, "OUT"), tensors.Selection(include, exclude, slots)
        work = export.Export(self._public(), selection, progress, format, vocabulary, dtype)
        return work.write(place, self._choice(step), all)

    def follow(self, *, timeout: float | str | None = None) -> Iterator[CheckpointInfo]:
        """Yields the latest checkpoint and then each new one, until none has come for `timeout`.

        It ends with a finished run. A job does not delete the one that you were given last.
        """
        seconds = math.inf if timeout is None else parse_seconds(timeout, "timeout", zero=True)
        connection, reader = self._public(), self._reader(integrity.SIZES)

        def explained() -> Generator[CheckpointInfo, None, None]:
            with _explained():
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
            location, deadline = self._location, self._deadline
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
            rate = unbound_rate_limit(_BUCKET_REQUESTS_PER_SECOND if location.bucket else None)
            self._opened[public] = connect(location, retry, rate, self._user_project, public=public)
            self._opened[public].events.tell_of_retries()
        return self._opened[public]

    def _public(self) -> Connection:
        """Returns the connection for reading, which does without credentials if it must."""
        return self._connection(public=True)

    def _reader(self, depth: int = integrity.CHECKSUMS) -> RunReader:
        return reader_of(self._public(), depth)

    def _open(self, dir: str | os.PathLike[str] | Location) -> Run:
        return Run(
            str(dir) if isinstance(dir, Location) else dir, self._deadline, None, self._user_project
        )

    def _as_checkpoint(self) -> tuple[Location, str] | None:
        """Returns the folder and the prefix, if `dir` is the path of a checkpoint or its file."""
        folder, name = self._location.split()
        with contextlib.suppress(StoreError), self._open(folder) as run:
            prefix = checkpoint_at(run._reader(), name) if name else None
            return (folder, prefix) if prefix else None
        return None

    def _list_as_checkpoint(self) -> Listing | None:
        found = self._as_checkpoint()
        if found is None:
            return None
        with self._open(found[0]) as run:
            whole = run.listing()
        own = tuple(one for one in whole.checkpoints if one.name == found[1])
        problems = tuple(f"{one.name} is not whole." for one in own if not one.whole)
        return replace(whole, checkpoints=own, stage=None, problems=problems, remedy=None)

    def _name(self, step: Step) -> str:
        if step == "best":
            view = self._view()
            if all(one.prefix != step for one in view.checkpoints):
                return find_best(view, self._public().pool, None, None).prefix
        return step.name if isinstance(step, CheckpointInfo) else str(step)

    def _choice(self, step: Step | None) -> str | None:
        return None if step is None else self._name(step)

    def _view(self) -> RunView:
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
        """Has a plan's `apply` ask for credentials, and raise only CheckpointError."""
        carry_out: Callable[..., Any] = plan._apply

        def apply(*arguments: Any) -> Any:
            self._connection()  # Planning did without credentials, so ask for them now.
            with _explained():
                return self._guarded(carry_out(*arguments))

        return replace(plan, _apply=apply)


def lookout_for(run: Run) -> Lookout:
    """Returns what `tfckpt run` watches a run through. It is not public."""
    return Lookout(run._public(), lambda: listing.find_stage(run._staging_dir, run._location))
