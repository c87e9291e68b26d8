import shutil

import pytest

from tests.cli.runs import OWNER, Folder, leave_stage
from tfckpt_hooks.storage.locks import FileLock


def stage_contents(stage):
    return {name: data for name, data in Folder(stage.folder).contents().items() if name != "lock"}


def test_publishes_steps_and_summaries(tfckpt, place, staging_dir):
    stage = leave_stage(staging_dir, place.add_run(1), 2, 3)
    (stage.side / "events.out.tfevents.1@0").write_bytes(b"summaries")
    result = tfckpt("push", staging_dir, place, "--json")
    assert (result.status, result.json["published"]) == (0, [2, 3])
    assert place.state().paths == ("model.ckpt-1", "model.ckpt-2", "model.ckpt-3")
    assert place.read("events.out.tfevents.1") == b"summaries"
    assert list(stage_contents(stage)) == ["parent.json"]
    assert tfckpt("verify", place, "--deep").status == 0


@pytest.mark.parametrize("within", [".", "steps", "steps/2-ab"])
def test_takes_the_stage_or_a_step_in_it_and_can_be_repeated(tfckpt, folder, staging_dir, within):
    path = leave_stage(staging_dir, folder, 1, 2).folder / within
    assert tfckpt("push", path, folder, "--json").json["published"] == [1, 2]
    before = folder.contents()
    assert tfckpt("push", path, folder).status == 0
    assert folder.contents() == before


def test_sends_summaries_when_no_step_waits(tfckpt, folder, staging_dir):
    stage = leave_stage(staging_dir, folder.add_run(1))
    (stage.side / "graph.pbtxt@whole").write_bytes(b"graph")
    assert tfckpt("push", staging_dir, folder).status == 0
    assert folder.read("graph.pbtxt") == b"graph"


def test_refuses_a_stage_that_a_live_job_holds(tfckpt, folder, staging_dir):
    stage = leave_stage(staging_dir, folder.add_run(1), 2)
    before, lock = folder.contents(), FileLock(stage.lock_file)
    assert lock.try_acquire(sign=True)
    try:
        result = tfckpt("push", staging_dir, folder)
    finally:
        lock.release()
    assert (result.status, folder.contents()) == (1, before)
    assert "A live job" in result.err


@pytest.mark.parametrize("other", ["empty", "another run", "a copy"])
def test_a_wrong_dir_harms_nothing(tfckpt, folder, source, staging_dir, other):
    stage = leave_stage(staging_dir, folder.add_run(1), 2)
    if other == "another run":
        source.add_run(1, seed=1)
    elif other == "a copy":
        shutil.copytree(folder.path, source.path)
    before = stage_contents(stage), source.contents()
    for path in (staging_dir, stage.folder, stage.steps):
        assert tfckpt("push", path, source).status == 2
    assert (stage_contents(stage), source.contents()) == before


def test_a_renamed_stage_goes_only_to_its_own_run(tfckpt, folder, source, staging_dir, tmp_path):
    stage = leave_stage(staging_dir, folder.add_run(1), 2)
    (stage.side / "graph.pbtxt@whole").write_bytes(b"graph")
    stage.folder = rescued = stage.folder.rename(tmp_path / "rescued")
    before = stage_contents(stage), source.add_run(1).contents()
    assert tfckpt("push", rescued, source).status == 1
    assert (stage_contents(stage), source.contents()) == before
    assert tfckpt("push", rescued, folder, "--json").json["published"] == [2]


def test_a_run_that_moved_on_is_not_taken_over(tfckpt, folder, source, staging_dir, tmp_path):
    stage = leave_stage(staging_dir, folder.add_run(1), 2)
    before = stage_contents(stage), folder.add_run(1, 5).contents()
    result = tfckpt("push", staging_dir, folder)
    assert (result.status, (stage_contents(stage), folder.contents())) == (1, before)
    assert "moved on" in result.out
    copy = shutil.copytree(stage.steps / "2-ab", tmp_path / "copy")
    assert tfckpt("push", copy, source, "--json").json["published"] == [2]
    assert tfckpt("verify", source).status == 0


def test_reports_damaged_and_unfinished_steps(tfckpt, folder, staging_dir):
    stage = leave_stage(staging_dir, folder.add_run(1), 2, 3, 4)
    Folder(stage.steps).flip("3-ab/data-00000-of-00002")
    for name in ("manifest.json", "index"):
        (stage.steps / "4-ab" / name).unlink()
    result = tfckpt("push", staging_dir, folder, "--json")
    assert (result.status, result.json["published"], len(result.json["problems"])) == (1, [2], 2)


@pytest.mark.parametrize("named", [True, False])
def test_a_placed_step_takes_the_run_over_only_to_name_it(tfckpt, folder, staging_dir, named):
    stage = leave_stage(staging_dir, folder.add_run(1), 2)
    for name, data in Folder(stage.steps / "2-ab").contents().items():
        if name != "manifest.json":
            folder.write(f"model.ckpt-2.{name}", data)
    if named:
        folder.set_state("model.ckpt-2", "model.ckpt-1", "model.ckpt-2")
    result = tfckpt("push", staging_dir, folder)
    assert (result.status, folder.state().latest, stage.step_folders()) == (0, "model.ckpt-2", [])
    assert (folder.read(".tfckpt/owner") == OWNER) == named
