"""A stage that runs out of room."""

import subprocess
import sys
import threading
from pathlib import Path

import pytest

from tests.training.support import (
    OUTAGE,
    Listener,
    Script,
    assert_exact,
    counter_model,
    estimator,
    eventually,
    quick_retry,
    train,
)
from tfckpt_hooks import CheckpointError
from tfckpt_hooks.stage.stage import parse_staging_dir
from tfckpt_hooks.storage.disk import Disk

pytestmark = pytest.mark.tensorflow

MEGABYTE_MODEL = counter_model(size=125_000)
ROOM_FOR_THREE = 3_500_000


def bytes_under(folder):
    try:
        return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
    except FileNotFoundError:  # It changed while it was being measured.
        return 0


def failing(emulator, listener):
    return lambda: (listener.wait(), emulator.set_faults(OUTAGE))


def test_wait_pauses_training_says_why_and_never_exceeds_the_limit(
    bucket_dir, emulator, tmp_path, log
):
    listener = Listener(staging_dir=tmp_path, max_staged_bytes=ROOM_FOR_THREE)
    script, sizes, paused_at = Script(), [0], []

    def watch_then_heal():
        def paused():
            sizes.append(bytes_under(tmp_path))
            return "The stage is full" in log.text and script.trained[-1:] == [9]

        eventually(paused)
        retries = listener.status().retries
        eventually(lambda: paused() and listener.status().retries > retries + 20)
        paused_at.append(script.trained[-1])
        emulator.set_faults(None)

    threading.Thread(target=watch_then_heal, daemon=True).start()
    train(
        estimator(bucket_dir, MEGABYTE_MODEL),
        listener,
        12,
        {1: failing(emulator, listener)},
        [script],
    )
    assert paused_at == [9]
    assert 3_000_000 < max(sizes) <= ROOM_FOR_THREE
    assert "max_staged_bytes is 3.3 MiB" in log.text
    assert_exact(bucket_dir, [0, 2, 4, 6, 8, 10, 12])


def test_drop_oldest_drops_middle_steps_and_says_which(bucket_dir, emulator):
    listener = Listener(max_staged_bytes=ROOM_FOR_THREE, when_full="drop_oldest")

    def heal():
        eventually(lambda: 12 in listener.steps("staged"))
        emulator.set_faults(None)

    threading.Thread(target=heal, daemon=True).start()
    train(estimator(bucket_dir, MEGABYTE_MODEL), listener, 12, {1: failing(emulator, listener)})
    assert listener.steps("dropped") == [4, 6, 8]
    assert_exact(bucket_dir, [0, 2, 10, 12])


def test_the_wait_for_room_ends_at_the_deadline(folder, monkeypatch):
    listener = Listener(retry=quick_retry(deadline=3))

    def fill_disk():
        listener.wait()
        monkeypatch.setattr(Disk, "space", lambda self, path: (10**9, 10**10))

    with pytest.raises(CheckpointError, match=r"step 2 needs .* a tenth is left free"):
        train(estimator(folder), listener, 9, {1: fill_disk})
    assert_exact(folder, [0])


def test_too_little_room_for_one_checkpoint_fails_before_step_one(folder, tmp_path):
    listener, script = Listener(staging_dir=tmp_path / "small", max_staged_bytes="500kB"), Script()
    with pytest.raises(CheckpointError, match=r"needs 1\.\d MiB, but the stage .*/small/.* 488"):
        train(estimator(folder, MEGABYTE_MODEL), listener, 2, hooks=[script])
    assert script.trained == []


@pytest.mark.oldest_stack
@pytest.mark.parametrize("route", ["local", "gather"])
def test_a_disk_that_fills_in_mid_write_publishes_nothing_torn(tmp_path, folder, route):
    mount = 'mount -t tmpfs -o size=4m none "$1" && shift && exec "$@"'
    program = (
        f"from {__name__} import *; fill_a_real_disk({folder!r}, {str(tmp_path)!r}, {route!r})"
    )
    (tmp_path / "disk").mkdir()
    command = ["unshare", "-rm", "sh", "-c", mount, "sh", tmp_path / "disk", sys.executable]
    done = subprocess.run([*command, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "The stage is full, so step 2 waits" in done.stderr
    assert_exact(folder, [0, 2, 4])


def fill_a_real_disk(folder, tmp_path, route):
    disk = Path(tmp_path, "disk")
    listener = Listener(staging_dir=disk, route=route)
    Disk.space = lambda self, path: (
        10**12,
        10**12,
    )  # As when a neighbour fills it after the check.

    def fill():
        listener.wait()
        eventually(lambda: bytes_under(disk) < 100_000)
        (disk / "filler").write_bytes(bytes(3_600_000))

    def free_later():
        eventually(lambda: listener._trainer.job._background.stager.waiting_for_room)
        (disk / "filler").unlink()

    train(estimator(folder, MEGABYTE_MODEL), listener, 4, {1: fill, 3: free_later})


def test_the_default_stage_is_private_and_outlives_a_reboot(folder, tmp_path, monkeypatch):
    monkeypatch.delenv("XDG_STATE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    train(estimator(folder), Listener(), 1)
    assert parse_staging_dir(None) == tmp_path / ".local/state/tfckpt-hooks"
    (stage,) = parse_staging_dir(None).iterdir()
    assert stage.stat().st_mode & 0o777 == 0o700


def test_steps_that_were_set_aside_count_toward_the_limit(folder, tmp_path):
    listener = Listener(staging_dir=tmp_path / "stage", max_staged_bytes=ROOM_FOR_THREE)
    train(estimator(folder, MEGABYTE_MODEL), listener, 1)
    (stage,) = (tmp_path / "stage").iterdir()
    (stage / "aside").mkdir(exist_ok=True)
    (stage / "aside" / "old").write_bytes(bytes(3_000_000))
    with pytest.raises(CheckpointError, match=r"2\.9 MiB in aside/, yours to delete"):
        train(estimator(folder, MEGABYTE_MODEL), listener, 2)
