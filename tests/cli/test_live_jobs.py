"""No command stops a healthy job unasked, and no result depends on this machine's clock."""

import json
import os
import socket
import threading
import time

import pytest

from tests.cli.runs import OWNER, Folder, leave_stage
from tests.cli.test_tending import BEAT, beat
from tfckpt_hooks import CheckpointError, open_run
from tfckpt_hooks.formats import names, records
from tfckpt_hooks.storage.locks import FileLock

TAKEOVERS = {
    "push": lambda source, run: ["push", source, run],
    "copy": lambda source, run: ["copy", source, run],
    "pull": lambda source, run: ["pull", source, run],
    "repair": lambda source, run: ["repair", run, "--step", 20, "--yes"],
}


def with_a_job(place, **changes):
    place.add_run(20, 30).write(names.OWNER, OWNER)
    beat(place, state="running", **changes)
    return place


def backdate(folder, name, seconds):
    os.utime(folder.path / name, (time.time() - seconds,) * 2)


def beat_in(stage):
    stage.heartbeat_file.write_text(
        json.dumps({**BEAT, "state": "running", "time": time.time(), "host": socket.gethostname()})
    )


@pytest.mark.parametrize("command", TAKEOVERS.values(), ids=TAKEOVERS)
def test_a_command_stops_a_live_job_only_when_told_to(tfckpt, source, folder, command):
    arguments, before = command(source.add_run(10), with_a_job(folder)), folder.contents()
    result = tfckpt(*arguments)
    assert (result.status, folder.contents()) == (1, before)
    assert "A job on tpu-vm" in result.err and "--stop-job" in result.err
    assert tfckpt(*arguments, "--stop-job").status == 0
    status = tfckpt("status", folder, "--json").json
    assert (folder.read(names.OWNER) != OWNER, status["state"]) == (True, "stopped")
    assert "--stop-job" in status["last_error"]


def test_a_plan_for_a_repair_tells_of_the_job(tfckpt, folder):
    assert "also needs --stop-job" in tfckpt("repair", with_a_job(folder), "--step=20").err


def test_a_program_must_say_so_too(source, bucket):
    with open_run(source.add_run(10).url) as origin, open_run(with_a_job(bucket).url) as run:
        for act in [
            lambda **leave: origin.copy(bucket.url, **leave),
            lambda **leave: run.push(source.add_run(11).url, **leave),
            lambda **leave: run.plan_repair(20).apply(**leave),
        ]:
            beat(bucket, state="running")
            with pytest.raises(CheckpointError, match="stop_job=True"):
                act()
            act(stop_job=True)
    assert bucket.steps() == [10, 11, 20]


def test_what_changes_no_checkpoint_goes_on_beside_a_live_job(tfckpt, source, folder):
    tfckpt("pin", source.add_run(20), 20)
    assert tfckpt("copy", source, with_a_job(folder)).status == 0
    assert (folder.read(names.OWNER), names.PINS + "20" in folder.names()) == (OWNER, True)


@pytest.mark.parametrize("command", TAKEOVERS.values(), ids=TAKEOVERS)
@pytest.mark.parametrize("lives", [True, False])
def test_the_stages_lock_tells_at_once_wherever_the_stage_is(
    tfckpt, source, folder, tmp_path, command, lives
):
    stage = leave_stage(tmp_path / "elsewhere", folder)
    beat_in(stage)
    with_a_job(folder, host=socket.gethostname(), stage=str(stage.folder))
    lock = FileLock(stage.lock_file)
    assert not lives or lock.try_acquire()
    status = tfckpt(*command(source.add_run(10), folder)).status
    lock.release()
    assert status == (1 if lives else 0)


@pytest.mark.parametrize(("pid", "status"), [(1, 0), (2, 1)], ids=["its own job", "another job"])
def test_a_dead_jobs_stage_is_pushed_at_once_unless_another_job_has_begun(
    tfckpt, folder, staging_dir, pid, status
):
    stage = leave_stage(staging_dir, folder.add_run(20, 30), 40)
    beat_in(stage)
    with_a_job(
        folder,
        host=socket.gethostname(),
        pid=pid,
        stage=str(stage.folder) if pid == 1 else "/far/away",
    )
    assert tfckpt("push", staging_dir, folder).status == status


@pytest.mark.parametrize("lives", [True, False])
def test_a_job_whose_heartbeat_is_late_is_watched(tfckpt, source, folder, lives):
    source.add_run(10)
    backdate(with_a_job(folder), names.STATUS, 60)
    age = 0 if lives else records.OVERDUE_SECONDS + 1
    news = threading.Timer(0.3, backdate, [folder, names.STATUS, age])
    news.start()
    assert tfckpt("push", source, folder).status == (1 if lives else 0)
    news.join()


def test_an_error_spells_out_control_characters_from_the_run(folder):
    with_a_job(folder, host="vm\x1b[2J")
    with open_run(folder.url) as run, pytest.raises(CheckpointError, match=r"on vm\\x1b\[2J is"):
        run.plan_repair(20).apply()


def test_a_silent_job_may_have_come_further_than_it_said(tfckpt, folder):
    backdate(with_a_job(folder, committed_step=30, steps_at_risk=0), names.STATUS, 125)
    lines = [" ".join(line.split()) for line in tfckpt("status", folder).out.splitlines()]
    assert {"Step: at least 30", "Steps at risk: unknown"} <= set(lines)
    assert tfckpt("status", folder, "--json").json["is_lower_bound"]


@pytest.mark.parametrize("skew", [-3600, 180, 3600])
def test_a_wrong_clock_changes_no_result(tfckpt, place, monkeypatch, tmp_path, skew):
    with_a_job(place).write(f"{names.HOLDS}model.ckpt-20@ab", b"")
    place.write(".tfckpt/tmp/spool", b"data")
    source = Folder(tmp_path / "old").add_run(10)
    right, right_ns = time.time, time.time_ns
    monkeypatch.setattr(time, "time", lambda: right() + skew)
    monkeypatch.setattr(time, "time_ns", lambda: right_ns() + skew * 10**9)
    status = tfckpt("status", place, "--max-age", "1m", "--json").json
    assert (status["ok"], status["state"]) == (True, "running")
    assert [tfckpt(*c).status for c in (["save", place], ["push", source, place])] == [0, 1]
    assert tfckpt("gc", place, "--older-than", "1m", "--json").json["garbage"] == []
    with open_run(place.url) as run:
        oldest = run.checkpoints()[0]
    assert ("in use" in oldest.kept_for, oldest.age < 60) == (True, True)
    place.delete(f"{names.HOLDS}model.ckpt-20@ab")
    assert (tfckpt("prune", place, "--keep-last=1", "--keep-every-steps=99", "--yes").status) == 1
    assert place.steps() == [20, 30]
