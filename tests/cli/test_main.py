import contextlib
import fcntl
import json
import os
import pty
import struct
import subprocess
import sys
import termios

import pytest

from tests.cli.runs import Bucket
from tfckpt_hooks import ProgressUpdate
from tfckpt_hooks.cli import progress
from tfckpt_hooks.testing import Emulator, Fault, FaultPlan

COMMAND = [sys.executable, "-m", "tfckpt_hooks.cli"]
HOSTILE = "a\x1b[2J\r\x9b\u202eb"


@pytest.mark.parametrize("call", ["ls", "verify", "repair --yes", "gc --yes", "pin 1", "unpin 1"])
def test_an_empty_dir_is_a_wrong_call(tfckpt, place, call):
    command, *rest = call.split()
    result = tfckpt(command, place, *rest, "--json")
    assert (result.status, result.json["error"]["kind"], place.names()) == (2, "usage", [])
    assert "Check the spelling" in result.err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "Usage"),
        (["list"], "No such command"),
        (["ls"], "tfckpt ls --help"),
        (["ls", "gs:/bucket/run"], "Write 'gs://bucket/run'"),
        (["ls", "gs://absent/run"], "bucket exists"),
        (["ls", ""], "is empty"),
        (["ls", __file__], "is a file"),
        (["ls", "gs://bucket/run/model.ckpt-5"], "the folder that holds it"),
        (["ls", "x", "--deadline", "soon"], "--deadline must be a time"),
        (["gc", "x", "--older-than", "-1"], "--older-than must be"),
        (["pin", "x"], "STEP"),
        (["gin-path", "other"], "staged_gcs.gin"),
        (["emulator", "gs://bucket"], "Give a folder"),
        (["emulator", "x", "--faults", __file__], "fault plan"),
    ],
)
def test_wrong_calls_are_explained(tfckpt, bucket, arguments, words):
    result = tfckpt(*arguments)
    assert (result.status, result.out) == (2, "")
    assert words in result.err


def test_the_folder_above_a_run_names_what_is_in_it(tfckpt, folder):
    assert "Folders there: run/" in tfckpt("ls", folder.add_run(1).path.parent).err


def test_an_outage_is_told_and_then_given_up(tfckpt, bucket):
    bucket.emulator.set_faults(FaultPlan(Fault("error")))
    result = tfckpt("ls", bucket, "--deadline", "0.3s", "--json")
    assert (result.status, result.json["error"]["kind"]) == (1, "fault")
    assert "Retrying" in result.err
    assert "--deadline" in result.json["error"]["message"]


def test_requester_pays(tfckpt, tmp_path, monkeypatch):
    with Emulator(tmp_path / "gcs", requester_pays=True) as emulator:
        for variable, value in emulator.environment().items():
            monkeypatch.setenv(variable, value)
        run = Bucket(emulator, "run").add_run(1)
        assert "--user-project" in tfckpt("ls", run).err
        assert tfckpt("ls", run, "--user-project", "payer").status == 0


def test_control_characters_are_escaped_in_results_logs_and_errors(tfckpt, folder):
    folder.add_run(1, 2, basename=HOSTILE.replace("\r", ""))
    folder.add_steps(1, 2, basename=HOSTILE)
    folder.delete("checkpoint")
    folder.delete(f"{HOSTILE}-2.index")
    folder.write(f"{HOSTILE}-3_temp/part-00000-of-00001.index", b"")
    for call in ("ls", "gc", "repair --step 2", "repair", "repair --yes", "verify", "ls --json"):
        command, *flags = call.split()
        result = tfckpt(command, folder, *flags)
        text = result.out + result.err
        assert "[2J" in text
        assert text.replace("\n", "").isprintable()


def test_a_closed_pipe_ends_quietly(folder):
    reading, writing = os.pipe()
    os.close(reading)
    call = [*COMMAND, "ls", str(folder.add_run(1))]
    done = subprocess.run(call, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


def test_progress_in_a_pipe_is_a_plain_line_now_and_then(capsys):
    show = progress.Lines(iter([0, 4, 6]).__next__)
    for done in (0, 512, 1024):
        show(ProgressUpdate("Uploading", done, 4096, "byte", finished=False))
    assert capsys.readouterr().err == "Uploading: 1.0 KiB of 4.0 KiB, about 18 s left\n"


@pytest.mark.oldest_stack
def test_progress_on_a_terminal_is_a_bar(source, bucket):
    bucket.emulator.set_faults(FaultPlan(Fault("stall", operations=["write"], name="/parts/")))
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    call = [*COMMAND, "push", str(source.add_run(1)), str(bucket), "--json"]
    with subprocess.Popen(call, stdout=subprocess.PIPE, stderr=terminal) as process:
        os.close(terminal)
        shown = b""
        while b"Uploading:   0%|" not in shown:
            shown += os.read(screen, 4096)
        bucket.emulator.set_faults(None)
        with contextlib.suppress(OSError):
            while os.read(screen, 4096):
                pass
        assert json.load(process.stdout)["published"] == [1]
    os.close(screen)


@pytest.mark.parametrize(("redirection", "status"), [(">&-", 0), ("2>&-", 0), (">/dev/full", 1)])
def test_bears_with_closed_and_full_streams(folder, redirection, status):
    call = [sys.executable, "-m", "tfckpt_hooks.cli", "verify", str(folder.add_run(1)), "--json"]
    shell = ["sh", "-c", f'"$@" {redirection}', "sh", *call]
    result = subprocess.run(shell, capture_output=True, text=True, timeout=60)
    assert (result.returncode, "Traceback" in result.stderr) == (status, False)


def test_a_bucket_name_that_is_not_utf8_is_a_wrong_call(tfckpt, bucket):
    assert tfckpt("ls", f"{bucket}\udcff").status == 2
