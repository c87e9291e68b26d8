import pytest

from tests.cli.runs import Bucket, leave_stage, shard_name
from tfckpt_hooks.formats.state import State, serialize_state
from tfckpt_hooks.storage.folder import FolderStore
from tfckpt_hooks.storage.locks import FileLock


def test_shows_each_state_and_writes_nothing(tfckpt, place):
    place.add_run(9, 10, 100)
    place.write(".tfckpt/pins/9", b"")
    place.delete(shard_name(10))
    before = place.contents()
    result = tfckpt("ls", place)
    rows = [line.split() for line in result.out.splitlines()[1:4]]
    assert [(row[0], row[5:]) for row in rows] == [
        ("9", ["2", "whole,", "pinned"]),
        ("10", ["?", "partial"]),
        ("100", ["2", "whole,", "latest"]),
    ]
    assert result.status == 1
    assert place.contents() == before


@pytest.mark.parametrize("with_state", [True, False])
def test_finds_any_basename_and_ignores_input_checkpoints(tfckpt, folder, with_state):
    folder.add_run(5, basename="my-net")
    folder.add_steps(7, basename="input.ckpt")
    folder.add_steps(8, basename="input_worker_0.ckpt")
    if not with_state:
        folder.delete("checkpoint")
    result = tfckpt("ls", folder, "--json")
    assert [step["prefix"] for step in result.json["steps"]] == ["my-net-5"]
    assert result.status == (0 if with_state else 1)


def test_a_seeded_run_is_sound(tfckpt, folder, source):
    seed = f"{source.add_run(1000)}/model.ckpt-1000"
    folder.set_state(seed)
    result = tfckpt("ls", folder, "--json")
    assert (result.status, result.json["starts_from"]) == (0, seed)


def test_a_step_that_is_being_deleted_is_no_fault(tfckpt, folder):
    folder.add_steps(1, 2)
    folder.delete("model.ckpt-1.index")
    state = State("model.ckpt-2", ("model.ckpt-2",), retiring=(("model.ckpt-1", 0.0),))
    folder.write("checkpoint", serialize_state(state))
    assert [tfckpt(command, folder).status for command in ("ls", "verify", "repair")] == [0, 0, 0]


def test_shows_what_is_staged_and_who_holds_it(tfckpt, folder, tmp_path):
    stage = leave_stage(tmp_path / "elsewhere", folder.add_run(1), 2)
    assert tfckpt("ls", folder, "--json").json["stage"] is None
    call = ("ls", folder, "--staging-dir", tmp_path / "elsewhere")
    assert "Staged here: step 2" in tfckpt(*call).out
    assert f"tfckpt push {stage.folder}" in tfckpt(*call).out
    lock = FileLock(stage.lock_file)
    assert lock.try_acquire(sign=True)
    try:
        assert tfckpt(*call, "--json").json["stage"]["in_use"]
    finally:
        lock.release()


def add_empty_steps(place, count):
    place.add_steps(count - 1)
    for step in range(count - 1):
        for suffix in ("index", "data-00000-of-00001"):
            place.write(f"model.ckpt-{step}.{suffix}", b"")
    prefixes = [f"model.ckpt-{step}" for step in range(count)]
    place.set_state(prefixes[-1], *prefixes)


def assert_only_lists(tfckpt, bucket, count):
    add_empty_steps(bucket, count)
    assert [step["step"] for step in tfckpt("ls", bucket, "--json").json["steps"]] == [
        *range(count)
    ]
    requests = bucket.emulator.requests()
    assert sum(request.operation == "list" for request in requests) > 10
    assert {r.name for r in requests if r.operation != "list"} == {
        f"{bucket.prefix}/checkpoint",
        f"{bucket.prefix}/model.ckpt-{count - 1}.index",
    }


def test_reads_only_listings_the_state_file_and_the_latest_index(tfckpt, bucket):
    assert_only_lists(tfckpt, bucket, 40)


@pytest.mark.full
def test_ten_thousand_checkpoints_in_a_bucket(tfckpt, gcs_emulator):
    assert_only_lists(tfckpt, Bucket(gcs_emulator, "run"), 10_000)


def test_ten_thousand_checkpoints_in_a_folder(tfckpt, folder, monkeypatch):
    add_empty_steps(folder, 10_000)
    opened, read = set(), FolderStore.read

    def recording_read(store, info, start, end):
        opened.add(info.name)
        return read(store, info, start, end)

    monkeypatch.setattr(FolderStore, "read", recording_read)
    result = tfckpt("ls", folder)
    assert (result.status, opened) == (0, {"checkpoint", "model.ckpt-9999.index"})
    assert "10,000 checkpoints" in result.out


def test_does_not_advise_pushing_what_a_rollback_disowned(tfckpt, folder, staging_dir):
    leave_stage(staging_dir, folder.add_run(1, 2), 3)
    assert "tfckpt push" in tfckpt("ls", folder).out
    tfckpt("repair", folder, "--step", 1, "--yes")
    assert "tfckpt push" not in tfckpt("ls", folder).out
    assert tfckpt("ls", folder, "--json").json["stage"]["disowned"] == [3]
