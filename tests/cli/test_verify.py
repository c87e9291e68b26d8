import pytest

from tests.cli.runs import shard_name
from tfckpt_hooks.run import integrity


def test_a_sound_run_is_checked_without_reading_shards(tfckpt, bucket):
    assert tfckpt("verify", bucket.add_run(1, 2, 3)).status == 0
    requests = bucket.emulator.requests()
    assert {request.operation for request in requests} == {"list", "stat", "read"}
    assert not [request for request in requests if ".data-" in request.name]


@pytest.mark.parametrize("flags", [[], ["--deep"]])
def test_names_every_bad_file(tfckpt, place, flags):
    place.add_run(1, 2, 3, 4, 5, 6)
    place.flip(shard_name(1, 1))
    place.write(shard_name(2), b"short")
    place.delete(shard_name(3))
    place.write("model.ckpt-4.index", b"garbage")
    place.delete("model.ckpt-5.index")
    result = tfckpt("verify", place, "--json", *flags)
    problems = [step["problems"] for step in result.json["steps"]]
    assert [[line.split()[0] for line in lines] for lines in problems] == [
        [shard_name(1, 1)],
        [shard_name(2)],
        [shard_name(3)],
        ["model.ckpt-4.index"],
        ["model.ckpt-5.index"],
        [],
    ]
    assert ("layer_1/kernel" in problems[0][0]) == bool(flags)
    assert result.status == 1
    assert tfckpt("verify", place, "--step", 6, *flags).status == 0
    assert tfckpt("verify", place, "--step", 7, *flags).status == 2


STATE_FAULTS = {
    "it is missing": lambda run: run.delete("checkpoint"),
    "cannot be used": lambda run: run.write("checkpoint", b'model_checkpoint_path: "mod'),
    "byte-order mark": lambda run: run.write(
        "checkpoint", b"\xef\xbb\xbf" + run.read("checkpoint")
    ),
    "which is not here": lambda run: run.set_state("model.ckpt-3"),
    "which is not whole": lambda run: run.flip(shard_name(2)),
    "in another folder": lambda run: run.set_state("/old/model.ckpt-2"),
}


@pytest.mark.parametrize("words", STATE_FAULTS)
def test_finds_each_state_fault_and_repair_mends_it(tfckpt, folder, words):
    STATE_FAULTS[words](folder.add_run(1, 2))
    result = tfckpt("verify", folder)
    assert result.status == 1
    assert words in result.out
    assert tfckpt("repair", folder, "--yes").status == 0
    assert tfckpt("verify", folder).status == 0


def test_a_step_retired_during_the_check_is_left_out(tfckpt, folder, monkeypatch):
    folder.add_run(1, 2)
    examine = integrity.examine

    def retire_first(store, step, *more):
        for info in step.files.values() if step.step == 1 else ():
            folder.delete(info.name)
        return examine(store, step, *more)

    monkeypatch.setattr(integrity, "examine", retire_first)
    result = tfckpt("verify", folder, "--json")
    assert (result.status, [step["step"] for step in result.json["steps"]]) == (0, [2])


@pytest.mark.parametrize(("length", "status"), [(10, 0), (9, 1), (6, 1), (0, 1)])
def test_a_deep_check_finds_a_graph_that_is_cut_short(tfckpt, place, length, status):
    place.add_run(1, 2).write("model.ckpt-1.meta", b"\x0a\x03abc\x12\x03def"[:length])
    place.write("model.ckpt-2.meta", b"meta_info_def {}")
    result = tfckpt("verify", place, "--deep")
    assert (result.status, result.out.count("meta is cut short")) == (status, status)
    assert "Whole: 2 of 2" in result.out
