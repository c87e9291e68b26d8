"""`tfckpt run` as a real process, over small commands that stand for a job."""

import contextlib
import fcntl
import json
import os
import pty
import shlex
import signal
import subprocess
import sys
import termios
import time
from pathlib import Path

import pytest

from tfckpt_hooks import open_run
from tfckpt_hooks.api import lookout_for
from tfckpt_hooks.operations.lookout import Lookout
from tfckpt_hooks.operations.supervise import with_patient_reads
from tfckpt_hooks.testing import Fault, FaultPlan

PROGRAMS = Path(__file__).with_name("programs")
FINISH = "beat('finished')"
# As ssh does, it drops the environment, joins the words for a shell, and hides a signal.
SSH = ["env", "-i", "sh", "-c", 'sh -c "$*"; s=$?; [ $s -gt 128 ] && exit 255; exit $s', "ssh"]


def until(condition, seconds=60):
    give_up = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < give_up
        time.sleep(0.02)


def lives(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


class Supervised:
    def __init__(self, folder):
        self.dir, self.log, self.process = folder / "run", folder / "log", None
        self.log.touch()

    def job(self, *acts):
        words = [sys.executable, "-S", PROGRAMS / "fake_job.py", self.dir, self.log, *acts]
        return list(map(str, words))

    def start(self, command, *flags, under=(), **options):
        argv = [sys.executable, PROGRAMS / "quick_supervisor.py", "run", self.dir, *flags]
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
        environment = {**os.environ, "PYTHONPATH": str(PROGRAMS.parents[2])}
        self.process = subprocess.Popen([*under, *argv, "--", *command], env=environment, **streams)
        return self

    def end(self):
        try:
            self.out, err = self.process.communicate(timeout=100)
        except subprocess.TimeoutExpired as late:
            pytest.fail(f"status {self.process.poll()}: {late.stderr}")
        self.err = (err or b"").decode()
        return self.process.returncode

    def notes(self):
        return [line for line in self.log.read_text().splitlines() if "waiting" not in line]

    def waiting(self, count=0):
        """Returns the processes that have come to wait, once there are so many."""
        until(lambda: self.log.read_text().count("waiting") >= count)
        return [int(word) for word in self.log.read_text().split() if word.isdigit()]


@pytest.fixture
def run(tmp_path):
    supervised = Supervised(tmp_path)
    yield supervised
    if supervised.process and supervised.process.poll() is None:
        supervised.process.kill()


def test_it_starts_again_after_a_crash_a_kill_and_a_false_end(run):
    acts = ["exit(3)", "beat(); commit(1); os.kill(os.getpid(), 9)", "beat(); commit(2)", FINISH]
    hook = f"echo hook >> {shlex.quote(str(run.log))}; false"
    assert run.start(run.job(*acts), "--before-restart", hook).end() == 0
    assert run.notes() == ["start", "hook"] * 3 + ["start"]
    for words in ("with 3", "with 137", "left training unfinished", "restart exited with 1"):
        assert words in run.err


@pytest.mark.parametrize(
    ("act", "flags", "starts", "status", "words"),
    [
        pytest.param("exit(7)", [], 3, 7, "3 starts in a row", marks=pytest.mark.full),
        ("exit(7)", ["--max-restarts=0"], 1, 7, "--max-restarts"),
        ("beat('failed', cause='diverged'); exit(1)", [], 1, 1, "diverged"),
        ("beat(); own(pid=1); exit(1)", [], 1, 1, "taken the run over"),
    ],
)
def test_it_ends_with_the_commands_status_and_says_why(run, act, flags, starts, status, words):
    assert (run.start(run.job(act), *flags).end(), len(run.notes())) == (status, starts)
    assert words in run.err.splitlines()[-1]


def test_a_refused_setting_is_told_by_the_exit_status_alone(run):
    program = "from tfckpt_hooks import RetryPolicy; RetryPolicy(deadline='soon')"
    command = [f"PYTHONPATH={PROGRAMS.parents[2]}", sys.executable, "-c", program]
    assert run.start([*SSH, "env", *map(shlex.quote, command)]).end() == 78
    assert run.err.count("Traceback") == 1 and "A setting was refused" in run.err


def test_it_judges_through_a_wrapper_like_ssh(run):
    job = run.job("beat(); os.kill(os.getpid(), 9)", "beat('failed', cause='diverged'); exit(1)")
    assert (run.start([*SSH, *map(shlex.quote, job)]).end(), run.notes()) == (1, ["start"] * 2)
    assert "exited with 255" in run.err and "diverged" in run.err


def test_a_hang_ends_the_whole_tree_before_the_next_start(run):
    hang = "spawn('wait()'); spawn('wait()', start_new_session=True); beat(still_for=99); wait()"
    look = (
        "note([p for p in open(log).read().split() if p.isdigit() and Path('/proc', p).exists()])"
    )
    assert run.start(run.job(hang, f"{look}; {FINISH}"), "--hang-timeout=90").end() == 0
    assert len(run.waiting()) >= 2 and "SIGTERM" in run.notes()
    assert run.notes()[-2:] == ["start", "[]"]
    assert "No step has ended for" in run.err and "so it is killed" in run.err


def test_a_job_in_a_group_of_its_own_under_a_patient_wrapper_is_told_to_save(run):
    job = run.job("wait(lambda: (note('saved'), exit(143)))")
    run.start(["bash", "-c", 'trap true TERM; setsid -w "$@"; exit $?', "bash", *job]).waiting(1)
    run.process.terminate()
    run.end()
    assert run.notes() == ["start", "SIGTERM", "saved"]


def test_a_look_that_fails_in_an_unforeseen_way_only_counts_as_unread(tmp_path):
    with open_run(tmp_path) as opened:
        stages = iter([None])
        lookout = Lookout(opened._public(), lambda: next(stages))
        assert [lookout.look().committed for _ in range(2)] == [0, None]


def test_what_a_finished_command_leaves_behind_is_stopped_in_order(run):
    leave = "spawn('wait(lambda: exit(0))', start_new_session=True)"
    assert run.start(run.job(f"{leave}; {FINISH}")).end() == 0
    assert (run.notes(), lives(*run.waiting())) == (["start", "SIGTERM"], False)


@pytest.mark.parametrize("names", ["SIGTERM", "SIGHUP", "SIGINT SIGINT", "SIGTERM SIGHUP"])
def test_a_signal_is_passed_on_as_one_stop_and_the_save_is_waited_for(run, names):
    job = run.job("wait(lambda: (note('saved'), exit(143)))")
    run.start(["sh", "-c", '"$@"; true', "sh", *job]).waiting(1)  # The shell dies at once.
    for name in names.split():
        run.process.send_signal(getattr(signal, name))
    assert (run.end(), run.notes()) == (143, ["start", "SIGTERM", "saved"])


@pytest.mark.full
def test_a_job_gets_the_grace_that_it_asks_for(run):
    save = "beat(grace_left=60), time.sleep(2.5), exit(5)"
    run.start(run.job(f"wait(lambda: ({save}))")).waiting(1)
    run.process.terminate()
    assert run.end() == 5


@pytest.mark.full
def test_a_signal_ends_the_command_before_a_restart_too(run):
    hook = shlex.join(run.job("wait(lambda: exit(0)) # child"))
    run.start(run.job("exit(1)"), "--before-restart", hook).waiting(1)
    run.process.terminate()
    assert (run.end(), run.notes()) == (143, ["start", "SIGTERM"])


def test_the_command_does_not_outlive_a_supervisor_that_is_killed(run):
    (pid,) = run.start(run.job("wait(lambda: exit(0))")).waiting(1)
    run.process.kill()
    until(lambda: not lives(pid))
    assert run.notes() == ["start", "SIGTERM"]


@pytest.mark.full
def test_under_nohup_a_hangup_changes_nothing(run):
    (pid,) = run.start(run.job("wait()", FINISH), under=["nohup"]).waiting(1)
    run.process.send_signal(signal.SIGHUP)
    os.kill(pid, signal.SIGKILL)
    assert (run.end(), run.notes()) == (0, ["start", "start"])


@pytest.mark.parametrize("ending", ["ctrl-c", "hangup"])
def test_the_command_reads_the_terminal_and_hears_its_end_as_sigterm(run, ending):
    ours, theirs = pty.openpty()
    job = run.job("note(input(), os.isatty(1)); wait(lambda: exit(143))")
    options = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    options["preexec_fn"] = lambda: (os.setsid(), fcntl.ioctl(0, termios.TIOCSCTTY, 0))
    run.start(job, **options)
    os.close(theirs)
    with open(ours, "wb", buffering=0) as terminal:
        terminal.write(b"typed\n")
        run.waiting(1)
        if ending == "ctrl-c":
            terminal.write(b"\x03")
            run.process.wait(60)
    assert (run.end(), run.notes()) == (143, ["start", "typed True", "SIGTERM"])


def test_as_a_containers_first_process_it_reaps_orphans_and_hears_sigterm(run):
    container = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc"]
    if subprocess.run([*container, "true"]).returncode:
        pytest.skip("this machine allows no process namespace")
    orphan = "orphan = subprocess.getoutput('sleep 0.1 >/dev/null 2>&1 & echo $!')"
    reaped = "while Path('/proc', orphan).exists(): time.sleep(0.02)"
    stop = "assert os.getppid() == 1; signal.pthread_sigmask(0, {15}); os.kill(1, 15)"
    job = run.job(f"{orphan}\n{reaped}\n{stop}; wait(lambda: exit(143))")
    assert (run.start(job, under=container).end(), run.notes()) == (143, ["start", "SIGTERM"])


def test_arguments_output_and_open_files_pass_as_they_are(run, monkeypatch):
    monkeypatch.delenv("GCS_RETRY_CONFIG_MAX_RETRIES")
    words = ["--json", "--help", "--", "", "a b", "$HOME;*", "'\"\\", "é\n", os.fsdecode(b"\xff")]
    show = "import os, sys, json; print(json.dumps([sys.argv[2:], dict(os.environ)]), flush=True)"
    show += "; os.write(1, os.read(int(sys.argv[1]), 9)); os.write(2, b'\\x1b[1m')"
    read, write = os.pipe()
    os.write(write, b"\xfe\r")
    run.start([sys.executable, "-S", "-c", show, str(read), *words], pass_fds=[read])
    for descriptor in (read, write):
        os.close(descriptor)
    assert run.end() == 0
    shown, rest = run.out.split(b"\n")
    arguments, environment = json.loads(shown)
    assert (arguments, rest, run.err[:4]) == (words, b"\xfe\r", "\x1b[1m")
    assert int(environment["GCS_RETRY_CONFIG_MAX_RETRIES"]) > 1000


def test_the_users_own_retry_settings_stand():
    count, delay = "GCS_RETRY_CONFIG_MAX_RETRIES", "GCS_RETRY_CONFIG_MAX_DELAY_TIME_US"
    assert with_patient_reads({count: "3"}) == {count: "3"}
    assert with_patient_reads({delay: "5"}).items() >= {delay: "5", count: "20000"}.items()


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("--", 2, "Missing argument"),
        ("--hang-timeout soon -- true", 2, "--hang-timeout must be"),
        ("--max-restarts -1 -- true", 2, "--max-restarts"),
        ("-- /no/such/program", 127, "Cannot start /no/such/program"),
        ("-- /", 126, "Permission denied"),
    ],
)
@pytest.mark.full
def test_a_wrong_call_starts_nothing(folder, arguments, status, words):
    argv = [sys.executable, "-m", "tfckpt_hooks.cli", "run", str(folder), *arguments.split()]
    result = subprocess.run(argv, capture_output=True, text=True)
    assert (result.returncode, words in result.stderr) == (status, True)


def test_a_run_that_may_not_be_read_is_refused_at_once(tfckpt, bucket, tmp_path):
    bucket.emulator.set_faults(FaultPlan(Fault("error", status=403)))
    assert tfckpt("run", bucket, "--", "touch", tmp_path / "started").status == 1
    assert not (tmp_path / "started").exists()


@pytest.mark.parametrize(
    ("fault", "committed", "is_outage"),
    [
        (Fault("error", times=2), 20, False),
        (Fault("error"), None, True),
        (Fault("error", operations="write"), 20, True),
        (Fault("error", status=403, operations="write"), 20, False),
        (Fault("error", status=403), None, False),
    ],
)
def test_a_look_tells_an_outage_and_changes_nothing(bucket, fault, committed, is_outage):
    before = bucket.add_run(20).contents()
    with open_run(bucket.url) as opened:
        lookout = lookout_for(opened)
        lookout.look()
        bucket.emulator.set_faults(FaultPlan(fault))
        look = lookout.look()
    assert (look.committed, look.is_outage, bucket.contents()) == (committed, is_outage, before)
