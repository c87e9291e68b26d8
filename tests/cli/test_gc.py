import os

import pytest

from tests.cli.runs import leave_stage

UUID = "0f" * 16
GARBAGE = [
    ".tfckpt/parts/7-dead/index.0-4",
    ".tfckpt/tmp/spool",
    "model.ckpt-3_temp/part-00000-of-00001.data-00000-of-00001.tempstate123",
    f"model.ckpt-4_temp_{UUID}/part-00000-of-00002.index",
]
PRECIOUS = [
    ".tfckpt/aside/x/model.ckpt-9.index",
    ".tfckpt/parts/2-ab/index.0-4",
    ".tfckpt/pins/1",
    "my_temp/part-00000-of-00001.index",
    "trial-1_temp/model.ckpt-5.index",
]


def test_deletes_only_garbage_and_only_with_yes(tfckpt, place, staging_dir):
    leave_stage(staging_dir, place.add_run(1), 2)
    for name in GARBAGE + PRECIOUS:
        place.write(name, b"data")
    before = place.contents()
    assert "Nothing to delete" in tfckpt("gc", place, "--yes").out
    assert "Add --yes to free 16 B" in tfckpt("gc", place, "--older-than", 0).out
    assert place.contents() == before
    assert "Freed 16 B" in tfckpt("gc", place, "--older-than", 0, "--yes").out
    after = place.contents()
    after.pop(".tfckpt/lock", None)
    assert after == {name: data for name, data in before.items() if name not in GARBAGE}


def test_a_folder_is_as_old_as_its_newest_object(tfckpt, folder):
    folder.add_run(1)
    old = ["model.ckpt-2_temp/part-00000-of-00002.index", GARBAGE[0]]
    for name in [*old, "model.ckpt-2_temp/part-00001-of-00002.index"]:
        folder.write(name, b"data")
    (folder.path / "model.ckpt-3_temp").mkdir()
    for name in [*old, "model.ckpt-3_temp"]:
        os.utime(folder.path / name, (0, 0))
    garbage = tfckpt("gc", folder, "--yes", "--json").json["garbage"]
    assert [item["name"] for item in garbage] == [".tfckpt/parts/7-dead/", "model.ckpt-3_temp/"]
    assert [path.name for path in folder.path.glob("*_temp")] == ["model.ckpt-2_temp"]


def test_deletes_the_marker_of_a_temp_folder(tfckpt, bucket):
    bucket.write(f"model.ckpt-4_temp_{UUID}/", b"")
    assert tfckpt("gc", bucket, "--older-than", 0, "--yes").status == 0
    assert bucket.names() == []


def test_does_not_follow_a_link(tfckpt, folder, source):
    source.write("part-00000-of-00001.index", b"data")
    (folder.add_run(1).path / "model.ckpt-2_temp").symlink_to(source.path)
    tfckpt("gc", folder, "--older-than", 0, "--yes")
    assert source.names()


@pytest.mark.parametrize(("given", "status"), [("a typo", 2), ("the stage itself", 0)])
def test_a_slip_in_staging_dir_costs_no_parts(tfckpt, folder, tmp_path, given, status):
    stage = leave_stage(tmp_path / "stages", folder.add_run(1), 2)
    folder.write(".tfckpt/parts/2-ab/shard", b"the only copy")
    path = tmp_path / "stagse" if given == "a typo" else stage.folder
    result = tfckpt("gc", folder, "--older-than", 0, "--yes", "--staging-dir", path)
    assert (result.status, folder.read(".tfckpt/parts/2-ab/shard")) == (status, b"the only copy")


def test_keeps_the_mark_of_a_commit_that_a_restart_would_finish(tfckpt, folder):
    folder.add_steps(1)  # The first commit lacks only the state file, whose generation is 0.
    current, outdated = (f".tfckpt/parts/1-ab/commit-{n}-0000abcd" for n in (0, 7))
    for name in (current, outdated):
        folder.write(name, b"")
    tfckpt("gc", folder, "--older-than", 0, "--yes")
    assert {current, outdated}.intersection(folder.names()) == {current}


def test_the_only_copy_of_the_newest_step_goes_only_when_asked_for(tfckpt, folder):
    passed, newest = (f".tfckpt/parts/{step}-ab/shard0-x/bundle.data" for step in (3, 9))
    for name in (passed, newest):
        folder.add_run(5).write(name, b"data")
        os.utime(folder.path / name, (0, 0))
    assert "--older-than 0" in tfckpt("gc", folder, "--yes").out
    assert {passed, newest}.intersection(folder.names()) == {newest}
    tfckpt("gc", folder, "--older-than", 0, "--yes")
    assert newest not in folder.names()
