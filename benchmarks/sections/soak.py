"""Real T5 on the TPU branch, with a continuous evaluator, through outages, SIGTERMs and kills."""

from __future__ import annotations

import contextlib
import datetime
import os
import random
import re
import signal
import statistics
import time
from typing import Any, NamedTuple

import psutil

from benchmarks.harness import MODEL_DIR, ROOT, Bench, Row
from benchmarks.report import Table, Targets
from tests.entry_points.launcher import Launcher
from tests.entry_points.tiny_t5 import OURS, TINY, bind, data_in_bucket, on_tpu, t5
from tests.training.pod import data
from tfckpt_hooks import open_run
from tfckpt_hooks.testing import Fault, FaultPlan

_CAUSES = ["outage", "SIGTERM", "kill"]
_SIGNALS = {"SIGTERM": signal.SIGTERM, "kill": signal.SIGKILL}
_LOOP, _SAVE_STEPS, _ROUND, _SAVE_EVERY, _GRACE = 100, 5000, 10_000, 10, 30
_STOCK_RETRIES = 10
_METRIC = "eval/tiny_reverse/sequence_accuracy"
_OUR_FLAGS = [
    OURS,
    bind("StagedCheckpointListener.route", "direct"),
    bind("StagedCheckpointListener.save_every", _SAVE_EVERY),
    bind("StagedCheckpointListener.retire_grace", 20),
    bind("Retention.keep_every_steps", _ROUND),
    bind("Retention.keep_best", 1),
    bind("Retention.metric", _METRIC),
    bind("Retention.mode", "max"),
]
_PROGRESS = re.compile(
    r"^I\d{4} (\S+) .*?\] (?:Restoring parameters from \S+-(\d+)|"
    r"(Running local_init_op)|Enqueue next \((\d+)\))",
    re.MULTILINE,
)


class _Event(NamedTuple):
    time: float
    cause: str
    seconds: float


class _Session(NamedTuple):
    first: int
    loops: list[tuple[float, int]]  # When each began, and its steps.
    cause: str  # Of its end.


def run(bench: Bench) -> Row:
    seconds = 60 * bench.pick(bench.options.minutes, 1.5)
    weather = _draw_weather(seconds)
    counts = ", ".join(f"{sum(e.cause == cause for e in weather)} {cause}s" for cause in _CAUSES)
    table = Table(
        f"{seconds / 60:g} minutes with {counts}. An outage lasts 10 to 40 s, and TensorFlow has "
        f"its default retries. The data is in the bucket. Both save every {_SAVE_STEPS} steps, "
        f"and ours also by the clock, every {_SAVE_EVERY} s.",
        contender="",
        kept_steps="steps kept",
        share="share of the time spent on them",
        outage="steps redone for outages",
        SIGTERM="for SIGTERMs",
        kill="for kills",
        worst_kill_seconds="the worst kill, s",
        evaluated="checkpoints evaluated",
        evaluator_deaths="evaluator's deaths",
        round_ones_whole="round ones whole",
        best_is_whole="the best is whole",
    )
    for name in bench.options.only or ["stock", "ours"]:
        with bench.with_bucket_in_memory(2**30):
            table.add({"contender": name, **_soak(bench, name, weather, seconds)})
    ours, targets = next((r for r in table.rows if r["contender"] == "ours"), {}), Targets()
    for cause in _CAUSES[:2]:
        targets.check(f"steps redone for {cause}s", ours.get(cause), "<=", 0)
    targets.check("the worst kill, s", ours.get("worst_kill_seconds"), "<=", _SAVE_EVERY)
    return {"rows": table.rows, "weather": weather, "targets": targets.rows}


def _draw_weather(seconds: float) -> list[_Event]:
    rng, events, now = random.Random(0), [], 0.0
    while True:
        for cause in rng.sample(_CAUSES, len(_CAUSES)):
            now += rng.uniform(30, 60)
            if now > seconds - 45:
                return events
            events.append(_Event(now, cause, rng.uniform(10, 40)))


class _Supervised:
    """A program that is started again whenever it has ended."""

    def __init__(self, launcher: Launcher, argv: list[str]) -> None:
        self.ended: list[tuple[str, str]] = []  # Each launch's log, and why it ended.
        self._launcher, self._argv, self._stack = launcher, argv, contextlib.ExitStack()
        self._start()

    def signal(self, cause: str) -> None:
        self._cause, self._kill_at = cause, time.monotonic() + _GRACE
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._job.pid, _SIGNALS[cause])

    def tend(self, restart: bool = True) -> bool:
        """Returns whether it is still running."""
        if psutil.pid_exists(self._job.pid) and time.monotonic() < self._kill_at:
            return True
        with contextlib.redirect_stdout(None):
            self._stack.close()
        self.ended.append((self._job.output(), self._cause))
        if restart:
            self._start()
        return restart

    def _start(self) -> None:
        self._cause, self._kill_at = "outage", float("inf")
        running = self._launcher.running(self._argv, cwd=ROOT)
        self._job = self._stack.enter_context(running)


def _soak(bench: Bench, name: str, weather: list[_Event], seconds: float) -> Row:
    from tests.training.cluster import Cluster

    emulator, scratch = bench.emulator, bench.scratch / name
    (scratch / "hidden").mkdir(parents=True)
    data.upload(emulator)
    flags = _OUR_FLAGS if name == "ours" else []
    with contextlib.ExitStack() as stack:
        options = {"modules": ["tensorflow_text"], "long_retries": True, "log": scratch / "log"}
        pod = stack.enter_context(Cluster(emulator, scratch / "hidden", 2, 1, **options))
        modules = ["t5.models.mesh_transformer"]
        launchers = [Launcher(emulator, modules, scratch, retries=_STOCK_RETRIES) for _ in range(2)]
        for launcher in launchers:
            stack.callback(launcher.close)
        trainer = _Supervised(launchers[0], _training(pod, flags))
        evaluator = _Supervised(launchers[1], _evaluation(flags))
        started, coming = time.monotonic(), list(weather)
        while time.monotonic() < started + seconds:
            if coming and time.monotonic() >= started + coming[0].time:
                _, cause, lasting = coming.pop(0)
                if cause == "outage":
                    emulator.set_faults(FaultPlan(Fault("error", seconds=lasting)))
                else:
                    trainer.signal(cause)
            trainer.tend()
            evaluator.tend()
            time.sleep(0.1)
        for program, cause in [(evaluator, "kill"), (trainer, "SIGTERM")]:
            program.signal(cause)
            while program.tend(restart=False):
                time.sleep(0.1)
    for number, (log, _) in enumerate([*trainer.ended, *evaluator.ended]):
        (bench.options.out / "logs" / f"soak-{name}-{number}.log").write_text(log)
    os.environ["STORAGE_EMULATOR_HOST"] = emulator.url
    return _judge(trainer.ended, "".join(log for log, _ in evaluator.ended), seconds) | {
        "evaluator_deaths": len(evaluator.ended) - 1
    }


def _training(pod: Any, flags: list[str]) -> list[str]:
    settings = {"train_steps": 10**9, "keep_checkpoint_max": 2}
    settings |= {"iterations_per_loop": _LOOP, "save_checkpoints_steps": _SAVE_STEPS}
    bindings = (bind(f"utils.run.{key}", value) for key, value in settings.items())
    return t5(MODEL_DIR, TINY, *flags, *on_tpu(pod.addresses), *data_in_bucket(), *bindings)


def _evaluation(flags: list[str]) -> list[str]:
    settings = [bind("utils.run.dataset_split", "validation"), bind("eval_checkpoint_step", None)]
    return t5(MODEL_DIR, "--gin_file=eval.gin", TINY, *flags, *settings)


def _sessions(launches: list[tuple[str, str]]) -> list[_Session]:
    sessions = []
    for log, cause in launches:
        restored, own = 0, []
        for stamp, step, begun, steps in _PROGRESS.findall(log):
            if step:
                restored = int(step)
            elif begun:
                own.append(_Session(restored, [], "outage"))
                restored = 0
            else:
                began = datetime.datetime.strptime(stamp, "%H:%M:%S.%f").timestamp()
                own[-1].loops.append((began, int(steps)))
        sessions += [*own[:-1], *(session._replace(cause=cause) for session in own[-1:])]
    return sessions


def _judge(launches: list[tuple[str, str]], evaluations: str, seconds: float) -> Row:
    """A loop that was cut off counts as run."""
    sessions, redone = _sessions(launches), {cause: [0] for cause in _CAUSES}
    for ended, following in zip(sessions, sessions[1:]):
        reached = ended.first + sum(steps for _, steps in ended.loops)
        redone[ended.cause].append(reached - following.first)
    pairs = [pair for session in sessions for pair in zip(session.loops, session.loops[1:])]
    step_seconds = statistics.median(
        (ended - began) / steps for (began, steps), (ended, _) in pairs
    )
    found = re.findall(rf"{_METRIC} at step (\d+): (\S+)", evaluations)
    scores = {int(step): float(value) for step, value in found}
    with open_run(MODEL_DIR) as run:
        kept = run.status().committed_step or 0
        whole = {one.step for one in run.verify().checkpoints if one.whole}
    best = max((v for step, v in scores.items() if step % _SAVE_STEPS == 0), default=None)
    return {
        **{cause: sum(steps) for cause, steps in redone.items()},
        "kept_steps": kept,
        "share": kept * step_seconds / seconds,
        "worst_kill_seconds": max(redone["kill"]) * step_seconds,
        "evaluated": len(scores),
        "round_ones_whole": whole >= set(range(0, kept + 1, _ROUND)),
        "best_is_whole": best is not None and any(scores.get(s, -1) >= best for s in whole),
    }
