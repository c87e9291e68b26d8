import json

import pytest

from tests.cli.runs import OWNER, RUN_ID, leave_stage, shard_name
from tfckpt_hooks.operations import repair


@pytest.mark.parametrize("flags", [[], ["--step", 1]])
def test_a_plan_changes_nothing(tfckpt, place, flags):
    place.add_run(1, 2, 3).flip(shard_name(3))
    before = place.contents()
    result = tfckpt("repair", place, *flags)
    assert result.status == 1
    assert "move step 3" in result.out
    assert place.contents() == before


def test_a_sound_run_is_not_taken_over(tfckpt, folder):
    before = folder.add_run(1, 2).contents()
    assert tfckpt("repair", folder, "--yes").status == 0
    assert tfckpt("repair", folder, "--yes", "--step", 2).status == 0
    assert folder.contents() == before


def test_rebuilds_from_whole_steps_and_keeps_the_rest_aside(tfckpt, place):
    place.add_run(1, 2, 3, 4).write("checkpoint", b"\0\0")
    place.flip(shard_name(2))
    place.delete("model.ckpt-4.index")
    before = set(place.contents().values())
    result = tfckpt("repair", place, "--yes", "--json")
    assert [step["step"] for step in result.json["damaged"]] == [2, 4]
    assert place.state().paths == ("model.ckpt-1", "model.ckpt-3")
    assert place.steps() == [1, 3]
    assert before <= set(place.contents().values())


def test_rolls_back_and_disowns_the_stage(tfckpt, place, staging_dir):
    place.add_run(1, 2, 3).add_steps(3, basename="input.ckpt")
    leave_stage(staging_dir, place, 4)
    result = tfckpt("repair", place, "--step", 1, "--yes", "--json")
    assert (result.json["rolled_back"], result.json["disowned"]) == ([2, 3], [4])
    assert (place.state().latest, place.state().discarding) == ("model.ckpt-1", ())
    assert "input.ckpt-3.index" in place.names()
    assert json.loads(place.read(".tfckpt/owner"))["run_id"] != RUN_ID
    assert tfckpt("push", staging_dir, place).status == 1
    assert "Nothing to repair" in tfckpt("repair", place, "--step", 1).out
    assert tfckpt("verify", place).status == 0


def test_a_plan_points_to_what_is_staged(tfckpt, folder, staging_dir):
    leave_stage(staging_dir, folder.add_run(1, 2), 3)
    folder.flip(shard_name(2))
    assert "Run `tfckpt push` first" in tfckpt("repair", folder).err
    assert tfckpt("push", staging_dir, folder).status == 0
    assert (tfckpt("verify", folder).status, folder.steps()) == (0, [1, 3])


def test_rolls_back_a_step_committed_just_before_the_takeover(tfckpt, folder, monkeypatch):
    folder.add_run(1, 2).write(".tfckpt/owner", OWNER)
    take_over = repair.take_over

    def after_a_commit(*arguments):
        folder.add_run(1, 2, 3)
        return take_over(*arguments)

    monkeypatch.setattr(repair, "take_over", after_a_commit)
    assert tfckpt("repair", folder, "--step", 1, "--yes", "--json").json["rolled_back"] == [2, 3]
    assert folder.steps() == [1]


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        (["--step", 1], 1, "is not whole"),
        (["--step", 7], 2, "no step 7"),
        ([], 1, "no whole checkpoint"),
    ],
)
def test_refuses_to_name_a_step_that_is_not_whole(tfckpt, folder, flags, status, words):
    folder.add_run(1).flip(shard_name(1))
    before = folder.contents()
    result = tfckpt("repair", folder, "--yes", *flags)
    assert (result.status, folder.contents()) == (status, before)
    assert words in result.err


@pytest.mark.parametrize("fault", ["a damaged parent", "a half-done commit"])
def test_does_not_move_what_a_staged_step_needs(tfckpt, folder, staging_dir, fault):
    stage = leave_stage(staging_dir, folder.add_run(1, 2), 3)
    if fault == "a damaged parent":
        folder.flip(shard_name(2))
    else:
        folder.write(shard_name(3), (stage.steps / "3-ab/data-00000-of-00002").read_bytes())
    before = folder.contents()
    result = tfckpt("repair", folder, "--yes")
    assert (result.status, folder.contents()) == (1, before)
    assert "Run `tfckpt push` first" in result.err
    assert tfckpt("repair", folder, "--yes", "--step", 1, "--json").json["disowned"] == [3]
