"""Checkpoints under any name, and folders as people leave them."""

import json
import shlex

import pytest

from tests.cli.runs import leave_stage, shard_name
from tfckpt_hooks.formats import table
from tfckpt_hooks.formats.state import State, serialize_state
from tfckpt_hooks.formats.wire import bytes_field, number_field
from tfckpt_hooks.testing import Fault, FaultPlan


def add_named(place, prefix, seed=0):
    place.add_steps(1, basename="scratch", seed=seed)
    for name in [name for name in place.names() if name.startswith("scratch-1.")]:
        place.write(name.replace("scratch-1", prefix), place.read(name))
        place.delete(name)
    return place


def advice(result):
    return shlex.split(result.out.rpartition("tfckpt ")[2])


def statuses(tfckpt, place):
    return [tfckpt(*call, place).status for call in (["ls"], ["verify"], ["repair", "--yes"])]


@pytest.mark.parametrize("with_state", [True, False])
@pytest.mark.parametrize(
    "prefix", ["model.ckpt", "bert_model.ckpt", "cp-0005.ckpt", "variables", "é 1"]
)
def test_a_checkpoint_without_a_number_is_listed_verified_and_pushed(
    tfckpt, source, place, prefix, with_state
):
    add_named(source, prefix)
    source.write(f"._{prefix}.index", b"from a Mac")
    source.write("vectors.index", b"of another program")
    if with_state:
        source.set_state(prefix, prefix)
    before = source.contents()
    assert [(s["step"], s["prefix"]) for s in tfckpt("ls", source, "--json").json["steps"]] == [
        (None, prefix)
    ]
    assert (statuses(tfckpt, source), source.contents()) == ([0, 0, 0], before)
    assert tfckpt("push", source, place, "--json").json["published_names"] == [prefix]
    assert tfckpt("verify", place, "--step", prefix).status == 0
    assert place.state().latest == prefix if with_state else "checkpoint" not in place.names()
    assert tfckpt("pin", place, prefix).status == 0
    assert "pinned" in tfckpt("ls", place).out
    assert tfckpt("unpin", place, prefix, "--json").json["changed"]


def a_final_save(run):
    add_named(run.add_run(10, 20, 30), "model.ckpt").set_state("model.ckpt", "model.ckpt")


def a_manager_that_counted_again(run):
    run.add_steps(1, 2, 3, 4, 5, basename="ckpt")
    run.set_state("ckpt-3", *(f"ckpt-{n}" for n in (4, 5, 1, 2, 3)))


def two_families(run):
    run.add_run(10, 20).add_run(15, basename="epoch.ckpt")


def an_earlier_step(run):
    run.add_run(10, 20).set_state("model.ckpt-10")


@pytest.mark.parametrize(
    "make", [a_final_save, a_manager_that_counted_again, two_families, an_earlier_step]
)
def test_a_sound_folder_is_left_alone_and_its_copy_loads_the_same(tfckpt, source, place, make):
    make(source)
    before = source.contents()
    assert (statuses(tfckpt, source), source.contents()) == ([0, 0, 0], before)
    assert tfckpt("push", source, place).status == 0
    assert place.state().latest == source.state().latest
    assert {name for name in before if name != "checkpoint"} <= set(place.names())
    assert statuses(tfckpt, place) == [0, 0, 0]


def test_a_push_of_another_family_does_not_change_what_a_run_loads(tfckpt, source, folder):
    source.add_run(900, basename="pretrained")
    result = tfckpt("push", source, folder.add_run(10))
    assert (result.status, folder.state().latest) == (0, "model.ckpt-10")
    assert tfckpt(*shlex.split(result.err.rpartition("tfckpt ")[2])).status == 0
    assert (folder.state().latest, folder.steps()) == ("pretrained-900", [10, 900])


def test_a_number_that_two_other_families_share_asks_for_a_name(tfckpt, folder):
    folder.add_run(1).add_steps(5, basename="a")
    folder.add_steps(5, basename="b")
    result = tfckpt("verify", folder, "--step", 5)
    assert (result.status, "a-5, b-5" in result.err) == (2, True)
    assert tfckpt("verify", folder, "--step", "b-5.index").status == 0


@pytest.mark.parametrize(
    "path",
    [
        r"C:\\Users\\me\\run\\model.ckpt-1",
        r".\\model.ckpt-1",
        "/content/drive/model.ckpt-1",
        "run/model.ckpt-1",
    ],
)
def test_a_path_from_another_machine_means_the_files_here(tfckpt, place, path):
    place.add_run(1, 2).set_state(path)
    result = tfckpt("ls", place)
    assert [line.split()[0] for line in result.out.splitlines() if "latest" in line] == ["1"]
    assert tfckpt(*advice(result), "--yes").status == 0
    assert (place.state().latest, place.steps()) == ("model.ckpt-1", [1, 2])


@pytest.mark.parametrize("latest", ["gone.ckpt", "/nowhere/model.ckpt-7", "model.ckpt-2"])
@pytest.mark.parametrize("numbered", [True, False])
def test_a_state_file_that_names_nothing_loadable_is_a_fault_with_advice_that_works(
    tfckpt, folder, latest, numbered
):
    folder.add_steps(1) if numbered else add_named(folder, "bert_model.ckpt")
    folder.add_steps(2)
    folder.write("model.ckpt-2.index", b"version https://git-lfs.github.com/spec/v1")
    folder.set_state(latest)
    assert tfckpt("ls", folder).status == 1
    result = tfckpt("verify", folder)
    assert (result.status, tfckpt(*advice(result), "--yes").status) == (1, 0)
    assert folder.state().latest == ("model.ckpt-1" if numbered else "bert_model.ckpt")


def test_an_index_over_our_limits_is_unknown_and_stays(tfckpt, folder):
    items = list(table.read_table(folder.add_run(1, 2).read("model.ckpt-2.index")))
    folder.write("model.ckpt-2.index", table.write_table([*items, (b"z" * 5000, items[-1][1])]))
    before = folder.contents()
    assert "not checked" in tfckpt("verify", folder).out
    assert (statuses(tfckpt, folder), folder.contents()) == ([0, 1, 0], before)


@pytest.mark.parametrize("version", [number_field(2, 2), bytes_field(3, b"\x05\x01")])
def test_a_bundle_version_that_tensorflow_refuses_is_not_whole(tfckpt, folder, version):
    items = dict(table.read_table(folder.add_run(1, 2).read("model.ckpt-2.index")))
    items[b""] = number_field(1, 2) + bytes_field(3, number_field(1, 1) + version)
    folder.write("model.ckpt-2.index", table.write_table(items.items()))
    before = folder.contents()
    assert "bundle version" in tfckpt("ls", folder).out
    assert (statuses(tfckpt, folder), folder.contents()) == ([1, 1, 1], before)


@pytest.mark.parametrize("name", ["checkpoint", shard_name(1)])
def test_a_gzipped_object_is_named(tfckpt, bucket, name):
    bucket.add_run(1).emulator.update(f"{bucket}/{name}", contentEncoding="gzip")
    result = tfckpt("verify", bucket)
    assert (result.status, "Content-Encoding: gzip" in result.out + result.err) == (1, True)


def test_ls_in_an_outage_shows_the_stage(tfckpt, bucket, staging_dir):
    leave_stage(staging_dir, bucket.add_run(1), 2)
    bucket.emulator.set_faults(FaultPlan(Fault("error")))
    result = tfckpt("ls", bucket)
    assert (result.status, "Staged here: step 2" in result.out, "503" in result.err) == (
        1,
        True,
        True,
    )


def test_ls_advises_no_push_of_a_stage_that_the_run_has_moved_past(tfckpt, folder, staging_dir):
    stage = leave_stage(staging_dir, folder.add_run(1), 2)
    out = tfckpt("ls", folder.add_run(1, 5)).out
    assert "moved on" in out and f"rm -r {stage.steps / '2-ab'}" in out and "tfckpt push" not in out


def test_ls_gives_ages_from_the_snapshot_and_the_whole_folders_size(tfckpt, place):
    place.add_steps(1)
    place.write("checkpoint", serialize_state(State("model.ckpt-1", ("model.ckpt-1",), (1e9,))))
    place.write("eval/events", bytes(5000))
    listing = tfckpt("ls", place, "--json").json
    assert listing["steps"][0]["saved"] == 1e9
    assert listing["folder_size"] == sum(map(len, place.contents().values()))


def test_push_rebuilds_a_manifest_that_lacks_a_shard(tfckpt, folder, staging_dir):
    manifest = leave_stage(staging_dir, folder.add_run(1), 2).steps / "2-ab" / "manifest.json"
    record = json.loads(manifest.read_text())
    manifest.write_text(json.dumps({**record, "files": record["files"][1:]}))
    assert (tfckpt("push", staging_dir, folder).status, folder.steps()) == (0, [1, 2])
    assert tfckpt("verify", folder).status == 0
