"""Each command that the runbook advises is run, on the trouble that it is advised for."""

import re
import struct
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.cli.runs import Folder, leave_stage, shard_name
from tfckpt_hooks.formats.bundle import ShardWriter, TensorSpec
from tfckpt_hooks.formats.index import serialize_index

RUNBOOK = (Path(__file__).parents[2] / "docs/runbook.md").read_text()
SCENES = {}


def advised(*commands):
    """A scene makes the trouble, yields the words for its commands, and checks the outcome."""

    def register(scene):
        SCENES[scene.__name__] = commands, scene
        return scene

    return register


@advised("ls DIR", "push STAGING_DIR DIR", "verify DIR")
def a_dead_job(at):
    leave_stage(at.staging_dir, at.run.add_run(1), 2)
    yield {"STAGING_DIR": at.staging_dir}
    assert at.run.state().latest == "model.ckpt-2"


@advised("push FOLDER OTHER")
def a_staged_checkpoint_for_another_run(at):
    stage = leave_stage(at.staging_dir, at.run.add_run(1), 2)
    (stage.side / "operative_config.gin@whole").write_bytes(b"a = 1")
    yield {"FOLDER": stage.steps / "2-ab", "OTHER": at.other}
    assert at.other.state().latest == "model.ckpt-2"
    assert (at.other.read("operative_config.gin"), len(stage.sealed_steps())) == (b"a = 1", 1)


@advised("push FOLDER OTHER")
def a_checkpoint_that_a_restart_set_aside(at):
    stage = leave_stage(at.staging_dir, at.run.add_run(1), 2)
    (stage.folder / "operative_config.gin").write_bytes(b"a = 1")
    yield {"FOLDER": stage.set_aside(stage.steps / "2-ab"), "OTHER": at.other}
    assert (at.other.steps(), at.other.read("operative_config.gin")) == ([2], b"a = 1")


@advised("repair DIR --step N")
def a_rollback(at):
    at.run.add_run(1, 2, 3)
    yield {"N": 1}
    assert (at.run.state().latest, at.run.steps()) == ("model.ckpt-1", [1])


@advised("copy DIR/.tfckpt/aside/FOLDER DIR --all")
def a_rollback_to_undo(at):
    at.tfckpt("repair", at.run.add_run(1, 2, 3), "--step=1", "--yes")
    yield {"FOLDER": next(name for name in at.run.names() if "/aside/" in name).split("/")[2]}
    assert (at.run.state().latest, at.run.steps()) == ("model.ckpt-3", [1, 2, 3])


@advised("repair DIR --last-finite")
def diverged_weights(at):
    for step, weight in [(1, 1), (2, float("nan"))]:
        pieces = []
        writer = ShardWriter(pieces.append)
        writer.add_numbers(TensorSpec("w", 1, (2,)), [struct.pack("<2f", 0, weight)])
        at.run.write(f"model.ckpt-{step}.data-00000-of-00001", b"".join(pieces))
        at.run.write(f"model.ckpt-{step}.index", serialize_index(writer.index))
    at.run.set_state("model.ckpt-2")
    yield {}
    assert at.run.state().latest == "model.ckpt-1"


@advised("pin DIR STEP")
def one_to_keep(at):
    at.run.add_run(1, 2, 3)
    yield {"STEP": 1}
    at.tfckpt("prune", at.run, "--keep-last=1", "--yes")
    assert at.run.steps() == [1, 3]


@advised("repair DIR", "verify DIR --deep")
def a_damaged_checkpoint(at):
    at.run.add_run(1, 2).flip(shard_name(2))
    assert "layer_0/kernel" in at.tfckpt("verify", at.run, "--deep").out
    yield {}
    assert at.run.state().latest == "model.ckpt-1"


@advised("repair DIR")
def a_copied_stock_run(at):
    at.run.add_run(1).set_state(f"{at.other.add_run(1)}/model.ckpt-1")
    yield {}
    assert at.run.state().latest == "model.ckpt-1"


@advised("gc DIR --older-than=0", "doctor DIR")
def a_dead_save(at):
    at.run.add_run(1).write(".tfckpt/parts/7-dead/index.0-4", b"data")
    yield {}
    assert [name for name in at.run.names() if "parts" in name] == []


@advised("push BACKUP DIR")
def no_whole_checkpoint(at):
    at.run.add_run(1).flip(shard_name(1))
    yield {"BACKUP": at.other.add_run(1)}
    assert at.tfckpt("verify", at.run).status == 0


@pytest.mark.parametrize(("commands", "scene"), SCENES.values(), ids=SCENES)
def test_the_advice_works(tfckpt, bucket, tmp_path, staging_dir, commands, scene):
    other = Folder(tmp_path / "other")
    acts = scene(SimpleNamespace(tfckpt=tfckpt, run=bucket, other=other, staging_dir=staging_dir))
    words = {"DIR": bucket, **next(acts)}
    for command in commands:
        filled = [re.sub("[A-Z_]+", lambda m: str(words[m[0]]), w) for w in command.split()]
        result = tfckpt(*filled, *(["--yes"] if filled[0] in ("repair", "gc") else []))
        assert result.status == 0, result
    assert next(acts, None) is None


def test_all_of_the_advice_is_run():
    run = [command for commands, _ in SCENES.values() for command in commands]
    advice = re.findall("`tfckpt ([^`]+)`", RUNBOOK)
    assert len(advice) > 10
    assert [one for one in advice if not any(command.startswith(one) for command in run)] == []
