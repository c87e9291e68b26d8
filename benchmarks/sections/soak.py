"""Real T5 on a TPU VM through each kind of interruption: ours under `tfckpt run`, beside stock."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from typing import Callable, Iterator, NamedTuple

import psutil

from benchmarks.harness import MODEL_DIR, ROOT, Bench, Row
from benchmarks.report import Table, Targets
from tests.entry_points.launcher import TINY_T5
from tests.entry_points.tiny_t5 import OURS, TINY, bind, data_in_bucket, on_tpu, t5, until
from tests.training.pod import data
from tfckpt_hooks import open_run
from tfckpt_hooks.policy.hangs import LEAST_PATIENCE
from tfckpt_hooks.policy.schedule import AUTO_SAVE_SECONDS
from tfckpt_hooks.testing import Emulator, Fault, FaultPlan

_WEATHER = ["outage", "shutdown", "kill", "hang", "lost machine"]
_SIGNALS = {
    "shutdown": [signal.SIGTERM, signal.SIGHUP],
    "kill": [signal.SIGKILL],
    "lost machine": [signal.SIGKILL],
}
_TIMES_THE_FLOOR = 1.25
_GIVE_UP_SECONDS = 600
_PLAIN_LOOP = ["sh", "-c", 'until "$@"; do :; done', "sh"]
_WARM_UP = "import tiny_task, t5.models.mesh_transformer_main; tiny_task.vocabulary_file()"


class _Step(NamedTuple):
    time: float
    pid: int
    number: int


class _Contender:
    """One run on a machine and a bucket of its own."""

    def __init__(self, bench: Bench, name: str) -> None:
        self.name, self._folder = name, bench.scratch / name
        self._log = bench.options.out / "logs" / f"soak-{name}.log"
        self._disk, self._steps = self._folder / "disk", self._folder / "steps"
        self._disk.mkdir(parents=True)
        self._steps.touch()
        self.began = self.ended = 0.0
        self.emulator = Emulator(self._folder / "gcs", name_interval=0)

    @contextlib.contextmanager
    def running(self, command: list[str]) -> Iterator[None]:
        environment = {
            **{name: value for name, value in os.environ.items() if not name.startswith("GCS_")},
            **self.emulator.environment(),
            "PYTHONPATH": f"{ROOT}:{TINY_T5}",
            "XDG_STATE_HOME": str(self._disk),
            "SOAK_STEPS": str(self._steps),
        }
        with self._log.open("w") as log:
            self.began = time.monotonic()
            process = self._process = subprocess.Popen(
                command, env=environment, stdout=log, stderr=log, start_new_session=True
            )
        try:
            yield
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
            process.wait()
            self.ended = time.monotonic()

    def steps(self) -> list[_Step]:
        if self._process.poll() is not None and not self.ended:
            raise RuntimeError(f"The run has ended. See {self._log}.")
        lines = (line.split() for line in self._steps.read_text().split("\n")[:-1])
        return [_Step(float(when), int(pid), int(number)) for when, pid, number in lines]

    def step_at(self, when: float) -> int:
        return max(step for step in self.steps() if step.time <= when).number

    def meet(self, kind: str, outage: float) -> Callable[[], bool]:
        """Begins an interruption. Returns a way to ask whether training has got over it."""
        pid, over = self.steps()[-1].pid, time.monotonic() + outage
        if kind == "outage":
            self.emulator.set_faults(FaultPlan(Fault("error", seconds=outage)))
            return lambda: self.steps()[-1].time > over
        if kind == "hang":
            (self._folder / f"hang-{pid}").touch()
        for number in _SIGNALS.get(kind, []):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
        if kind in ("shutdown", "lost machine"):
            _wait(lambda: not psutil.pid_exists(pid))
            shutil.rmtree(self._disk, ignore_errors=True)
        return lambda: self.steps()[-1].pid != pid


def run(bench: Bench) -> Row:
    outage, calm, save_steps = bench.pick((240, 30, 1000), (10, 3, 100))
    began = time.monotonic()
    subprocess.run([sys.executable, "-c", _WARM_UP], cwd=TINY_T5, capture_output=True, check=True)
    # A timeout that is given holds for a launch too.
    timeout = bench.pick(LEAST_PATIENCE, round(2.5 * (time.monotonic() - began)))
    flags = [TINY, *on_tpu(), "--module_import=benchmarks.children.paced_tpu", *data_in_bucket()]
    flags += [until(10**9), bind("utils.run.save_checkpoints_steps", save_steps)]
    training = [sys.executable, *t5(MODEL_DIR, *flags)]
    supervisor = [sys.executable, "-m", "tfckpt_hooks.cli", "run", MODEL_DIR]
    supervisor += bench.pick([], [f"--hang-timeout={timeout}"])
    stock, ours = both = [_Contender(bench, name) for name in ("stock", "ours")]
    with stock.emulator, ours.emulator:
        for contender in both:
            data.upload(contender.emulator)
        with stock.running([*_PLAIN_LOOP, *training]):  # noqa: SIM117
            with ours.running([*supervisor, "--", *training, OURS]):
                times, recovered = _go_through(stock, ours, outage, calm)
        os.environ["STORAGE_EMULATOR_HOST"] = ours.emulator.url
        with open_run(MODEL_DIR) as opened:
            report, kept = opened.report(), opened.status().committed_step or 0
            is_whole = opened.verify().ok

    launch = min(one.steps()[0].time - one.began for one in both)
    floors = {**dict.fromkeys(_WEATHER, launch), "outage": outage, "hang": timeout}
    step_seconds = {one.name: _step_seconds(one, times[0]) for one in both}
    table = Table(
        f"Seconds lost, the steps redone included. Both save every {save_steps} steps, of about "
        f"{step_seconds['ours']:.3f} s, and train for {calm} s between two interruptions.",
        kind="",
        floor="floor",
        ours="ours",
        times_floor="times the floor",
        stock="stock",
        stock_recovered="stock got over it",
    )
    for kind, start, end, has_recovered in zip(_WEATHER, times, times[1:], recovered):
        row: Row = {"kind": kind, "floor": floors[kind], "stock_recovered": has_recovered}
        for one in both:
            gained = one.step_at(end) - one.step_at(start)
            row[one.name] = end - start - gained * step_seconds[one.name]
        table.add({**row, "times_floor": row["ours"] / row["floor"]})
    goodput = {
        "ours": kept * step_seconds["ours"] / (ours.ended - ours.began),
        "stock": stock.steps()[-1].number * step_seconds["stock"] / (stock.ended - stock.began),
        "reported": report.goodput,
    }
    columns = {"ours": "ours", "reported": "by tfckpt report", "stock": "stock"}
    Table("The share of the time spent on steps that were kept:", **columns).add(goodput)
    targets = Targets()
    for row in (row for row in table.rows if row["kind"] != "hang"):
        redone = 0 if row["kind"] in ("outage", "shutdown") else AUTO_SAVE_SECONDS
        bound = _TIMES_THE_FLOOR * row["floor"] + redone
        targets.check(f"seconds lost to the {row['kind']}", row["ours"], "<=", bound)
    gap = None if report.goodput is None else 100 * abs(report.goodput - goodput["ours"])
    targets.check("points between the report and this count", gap, "<=", 2)
    targets.check("faults that verify finds", int(not is_whole), "<=", 0)
    return {"rows": table.rows, "goodput": goodput, "targets": targets.rows}


def _go_through(
    stock: _Contender, ours: _Contender, outage: float, calm: float
) -> tuple[list[float], list[bool]]:
    """Returns when each interruption came and the last calm ended, and whether stock recovered."""
    _wait(lambda: ours.steps() and stock.steps())
    time.sleep(2 * calm)
    times, recovered = [], []
    for kind in _WEATHER:
        times.append(time.monotonic())
        stock_trains, ours_trains = stock.meet(kind, outage), ours.meet(kind, outage)
        _wait(ours_trains)
        time.sleep(calm)
        if kind != "hang":  # Nothing ends stock's, but the next interruption.
            with contextlib.suppress(TimeoutError):
                _wait(stock_trains, _GIVE_UP_SECONDS if kind in _SIGNALS else calm)
        recovered.append(stock_trains())
    return [*times, time.monotonic()], recovered


def _step_seconds(contender: _Contender, until: float) -> float:
    """Returns a step's time in the second half of the first calm, with the gaps between loops."""
    steps = [step for step in contender.steps() if step.time < until]
    steps = steps[len(steps) // 2 :]
    return (steps[-1].time - steps[0].time) / (len(steps) - 1)


def _wait(condition: Callable[[], object], limit: float = _GIVE_UP_SECONDS) -> None:
    give_up = time.monotonic() + limit
    while not condition():
        if time.monotonic() > give_up:
            raise TimeoutError("Training stands still. See the soak's logs.")
        time.sleep(0.5)
