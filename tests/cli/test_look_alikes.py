"""Files and names that could be taken for something else."""

import pytest

from tests.cli.runs import Bucket, leave_stage
from tests.cli.test_any_checkpoint import add_named, advice, statuses
from tfckpt_hooks import CheckpointError, open_run
from tfckpt_hooks.formats.table import write_table
from tfckpt_hooks.testing import Fault, FaultPlan

V1 = write_table([(b"", b"saved slices")])


def listed(tfckpt, place, key="prefix"):
    return [one[key] for one in tfckpt("ls", place, "--json").json["steps"]]


@pytest.mark.parametrize(
    "others",
    [["faiss.index", "faiss.meta"], ["last.ckpt"], ["notes", "notes.meta"], ["epoch-3.index"]],
)
def test_files_of_other_programs_are_neither_listed_nor_moved(tfckpt, place, others):
    place.add_run(10)
    for name in others:
        place.write(name, b"PK\3\4 of another program")
    assert (statuses(tfckpt, place), listed(tfckpt, place)) == ([0, 0, 0], ["model.ckpt-10"])
    assert set(others) <= set(place.names())


@pytest.mark.parametrize(
    ("files", "whole"),
    [({"": V1}, True), ({"": V1[:-1]}, False), ({"-00000-of-00002": V1}, False)],
)
def test_a_v1_checkpoint_that_is_cut_short_is_not_whole(tfckpt, folder, files, whole):
    for ending, data in files.items():
        folder.write(f"model.ckpt-5{ending}", data)
    folder.set_state("model.ckpt-5")
    before = folder.contents()
    assert (listed(tfckpt, folder, "whole"), tfckpt("ls", folder).status) == ([whole], 1 - whole)
    tfckpt("repair", folder, "--yes")
    assert folder.contents() == before


def test_a_v1_checkpoint_elsewhere_is_not_replaced_by_its_namesake_here(tfckpt, folder, source):
    source.write("model.ckpt-5", V1)
    folder.add_steps(5)
    folder.set_state(f"{source}/model.ckpt-5")
    tfckpt("repair", folder, "--yes")
    assert folder.state().latest == f"{source}/model.ckpt-5"


@pytest.mark.parametrize("prefix", ["model.ckpt-20", "model.ckpt-00000020"])
def test_of_two_checkpoints_with_one_number_the_named_one_stays(tfckpt, place, prefix):
    add_named(add_named(place, "model.ckpt-20"), "model.ckpt-00000020", seed=1).set_state(prefix)
    assert (statuses(tfckpt, place), place.state().latest) == ([0, 0, 0], prefix)
    other = ({"model.ckpt-20", "model.ckpt-00000020"} - {prefix}).pop()
    assert tfckpt("repair", place, "--step", other, "--yes").status == 0
    assert place.state().latest == other


def test_a_prefix_may_look_like_a_shard(tfckpt, place):
    add_named(place, "fold-00001-of-00005").set_state("fold-00001-of-00005")
    assert (statuses(tfckpt, place), listed(tfckpt, place, "latest")) == ([0, 0, 0], [True])


def test_a_model_may_be_named_like_an_input_pipeline(tfckpt, place):
    assert listed(tfckpt, place.add_run(1, 2, basename="input.ckpt"), "step") == [1, 2]


def test_a_url_in_the_state_file_is_mended_since_tensorflow_cannot_follow_it(tfckpt, bucket):
    bucket.add_steps(10)
    bucket.set_state(f"{bucket}/model.ckpt-10")
    result = tfckpt("ls", bucket, "--user-project", "payer")
    assert (result.status, advice(result)[-2:]) == (1, ["--user-project", "payer"])
    assert (tfckpt(*advice(result), "--yes").status, bucket.state().latest) == (0, "model.ckpt-10")


def test_unpinning_one_family_leaves_the_pin_of_another(tfckpt, place):
    place.add_run(10).add_steps(10, basename="best.ckpt")
    for command, choice in [("pin", 10), ("pin", "best.ckpt-10"), ("unpin", "best.ckpt-10")]:
        tfckpt(command, place, choice)
    assert listed(tfckpt, place, "pinned") == [False, True]


def test_a_staged_checkpoint_that_lacks_only_its_manifest_is_offered(tfckpt, place, staging_dir):
    (leave_stage(staging_dir, place.add_run(10), 20).steps / "20-ab/manifest.json").unlink()
    assert tfckpt(*advice(tfckpt("ls", place))).status == 0
    assert place.state().latest == "model.ckpt-20"


def test_a_loop_of_links_is_no_crash(tfckpt, folder, tmp_path):
    for loop in (folder.add_run(10).path / "latest", tmp_path / "loop"):
        loop.symlink_to(loop)
    assert statuses(tfckpt, folder) == [0, 0, 0]
    assert all(
        [tfckpt("ls", tmp_path / "loop").status, tfckpt("push", tmp_path / "loop", folder).status]
    )


def test_a_folder_that_cannot_be_read_just_now_does_not_lose_to_a_namesake(bucket):
    elsewhere = Bucket(bucket.emulator, f"{bucket.prefix}-elsewhere").add_run(5, seed=1)
    bucket.add_run(5).set_state(f"{elsewhere}/model.ckpt-5")
    bucket.emulator.set_faults(FaultPlan(Fault("error", name="-elsewhere/")))
    with open_run(bucket.url) as run, pytest.raises(CheckpointError, match="-elsewhere"):
        run.tensors()
