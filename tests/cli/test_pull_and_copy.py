"""Checkpoints out of a run, whole."""

import google.auth
import google.auth.exceptions
import pytest

from tests.cli.runs import Bucket, shard_name
from tests.cli.test_any_checkpoint import add_named
from tfckpt_hooks import CheckpointError, open_run
from tfckpt_hooks.policy.units import MIB
from tfckpt_hooks.storage.disk import Disk
from tfckpt_hooks.storage.gcs import GcsStore
from tfckpt_hooks.storage.locks import FileLock
from tfckpt_hooks.testing import Fault, FaultPlan


@pytest.fixture
def other_bucket(bucket):
    bucket.emulator.create_bucket("other")
    other = Bucket(bucket.emulator, bucket.prefix)
    other.url = f"gs://other/{bucket.prefix}"
    return other


@pytest.fixture(params=["pull", "copy"])
def out(request, source, other_bucket):
    return request.param, source if request.param == "pull" else other_bucket


def files_of(place):
    return {
        name: data for name, data in place.contents().items() if name.startswith(("model", "op"))
    }


def bytes_read(bucket):
    return sum(r.bytes_out for r in bucket.emulator.requests(clear=True) if r.operation == "read")


@pytest.mark.parametrize(
    ("flags", "steps"), [([], [20]), (["--step", 10], [10]), (["--all"], [10, 20, 30])]
)
def test_the_copy_loads_what_was_asked_for(tfckpt, place, out, flags, steps):
    command, copy = out
    place.add_steps(10, 20, 30)
    place.set_state("/old/machine/model.ckpt-20")
    place.write("operative_config.gin", b"a = 1")
    before = place.contents()
    result = tfckpt(command, place, copy, *flags, "--json")
    assert (result.status, result.json["published"], "warning" in result.err) == (0, steps, False)
    assert copy.state().latest == f"model.ckpt-{10 if steps == [10] else 20}"
    assert files_of(copy).items() <= before.items() and "operative_config.gin" in copy.names()
    assert (copy.steps(), tfckpt("verify", copy).status, place.contents()) == (steps, 0, before)
    assert tfckpt(command, place, copy, *flags, "--json").json["present"] == steps


def test_a_copy_between_buckets_moves_no_shard_through_this_machine(tfckpt, bucket, other_bucket):
    bucket.add_run(10, size=MIB)
    assert tfckpt("copy", bucket, other_bucket).status == 0
    assert sum(r.bytes_in + r.bytes_out for r in bucket.emulator.requests()) < MIB / 10


def test_other_weights_at_the_destination_stay(tfckpt, bucket, out):
    command, copy = out
    before = copy.add_run(10, seed=1).contents()
    result = tfckpt(command, bucket.add_run(10), copy)
    assert (result.status, copy.contents()) == (1, before)
    assert "is in the way, and holds something else" in result.err


def test_a_damaged_checkpoint_is_not_copied(tfckpt, bucket, out):
    command, copy = out
    bucket.add_run(10).flip(shard_name(10))
    assert (tfckpt(command, bucket, copy).status, copy.names()) == (1, [])


def test_a_pull_that_was_cut_off_is_not_whole_and_goes_on_from_there(tfckpt, bucket, folder):
    bucket.add_run(10, size=16 * MIB)
    bucket.emulator.set_faults(
        FaultPlan(Fault("error", operations=["read"], name="data-", after=6))
    )
    assert tfckpt("pull", bucket, folder, "--deadline", 1).status == 1
    assert (folder.steps(), "checkpoint" in folder.names()) == ([], False)
    torn = next(folder.path.glob(".tfckpt/parts/*/data-00000*"))
    with open(torn, "rb+") as file:
        file.write(b"as after a power cut")
    bucket.emulator.set_faults(None)
    bytes_read(bucket)
    assert tfckpt("pull", bucket, folder).status == 0
    assert bytes_read(bucket) < 13 * MIB and files_of(folder) == files_of(bucket)
    assert [name for name in folder.names() if "parts" in name] == []


def test_a_copy_that_was_cut_off_copies_only_the_rest(tfckpt, bucket, other_bucket):
    bucket.add_run(10)
    bucket.emulator.set_faults(FaultPlan(Fault("error", operations=["copy"], name="data-00001")))
    assert (tfckpt("copy", bucket, other_bucket, "--deadline", 1).status, other_bucket.steps()) == (
        1,
        [],
    )
    bucket.emulator.set_faults(None)
    bucket.emulator.requests(clear=True)
    assert tfckpt("copy", bucket, other_bucket).status == 0
    assert sum(request.operation == "copy" for request in bucket.emulator.requests()) == 1


@pytest.mark.parametrize(("bad_reads", "message"), [([1], None), ([1, 1], "fails its checksum")])
def test_only_two_bad_reads_that_agree_end_a_pull(bucket, folder, monkeypatch, bad_reads, message):
    stock, flips = GcsStore.read, list(bad_reads)

    def read(store, info, start, end):
        data = stock(store, info, start, end)
        return (
            bytes([data[0] ^ flips.pop()]) + data[1:] if flips and "-00000-" in info.name else data
        )

    monkeypatch.setattr(GcsStore, "read", read)
    with open_run(bucket.add_run(10).url) as run:
        if message:
            with pytest.raises(CheckpointError, match=message):
                run.pull(folder.path)
        else:
            run.pull(folder.path)
    assert files_of(folder) == ({} if message else files_of(bucket))


@pytest.mark.parametrize("command", ["pull", "export"])
def test_too_little_disk_is_refused_before_the_first_byte(
    tfckpt, bucket, folder, monkeypatch, command
):
    monkeypatch.setattr(Disk, "space", lambda disk, path: (MIB, 100 * MIB))
    result = tfckpt(command, bucket.add_run(10, size=MIB), folder)
    assert "This needs 2.0 MiB" in result.err
    assert (folder.names(), bytes_read(bucket) < MIB / 10) == ([], True)


@pytest.mark.parametrize("command", ["pull", "export"])
@pytest.mark.parametrize("prefix", ["..", "-rf", "a b\x1b"])
def test_no_name_leads_outside_the_destination(tfckpt, bucket, tmp_path, command, prefix):
    add_named(bucket, prefix)
    add_named(bucket, "../../escaped")
    assert tfckpt(command, bucket, tmp_path / "in/out", "--all").status == 0
    assert [path.parent for path in tmp_path.rglob("*.index")] == [tmp_path / "in/out"]


@pytest.mark.parametrize(
    "command", ["pull", "show", "export", "ls", "verify", "status", "repair", "gc"]
)
def test_a_public_bucket_needs_no_credentials(tfckpt, bucket, folder, monkeypatch, command):
    def none_found(**_):
        raise google.auth.exceptions.DefaultCredentialsError("none")

    monkeypatch.setattr(google.auth, "default", none_found)
    monkeypatch.setenv("API_ENDPOINT_OVERRIDE", bucket.emulator.url)
    for variable in ("STORAGE_EMULATOR_HOST", "GOOGLE_APPLICATION_CREDENTIALS"):
        monkeypatch.delenv(variable)
    arguments = [bucket.add_run(10), *([folder] if command in ("pull", "export") else [])]
    assert tfckpt(command, *arguments).status == 0
    assert {request.operation for request in bucket.emulator.requests()} <= {"list", "stat", "read"}


def test_wrong_calls_say_what_to_give(tfckpt, folder, source):
    add_named(add_named(folder, "a.ckpt"), "b.ckpt")
    for arguments, advice in [
        ([source], "Give --step: b.ckpt, a.ckpt"),
        ([source, "--step", "a.ckpt", "--all"], "not both"),
        ([folder], "is the run itself"),
        (["gs://bucket/run"], "use copy"),
        ([f"{source}.npz"], "this would write a folder"),
    ]:
        result = tfckpt("pull", folder, *arguments)
        assert (result.status, advice in result.err) == (2, True)


def test_a_destination_that_goes_on_loading_other_weights_says_so(tfckpt, source, folder):
    result = tfckpt("pull", source.add_run(10), folder.add_run(20))
    assert (
        f"still names model.ckpt-20. To load the copy instead: tfckpt repair {folder}" in result.err
    )


def test_it_neither_guesses_the_latest_nor_replaces_a_foreign_file(tfckpt, source, folder):
    source.add_run(10, 20).set_state("model.ckpt-5")
    assert "Give --step: 20, 10" in tfckpt("pull", source, folder).err
    folder.write("checkpoint", b"\0 of another program")
    assert "is in the way" in tfckpt("pull", source, folder, "--step", 10).err
    assert folder.names() == ["checkpoint"]


def test_a_file_in_the_way_or_another_pull_is_refused_and_nothing_moves(tfckpt, source, folder):
    source.add_run(1)
    for name in [shard_name(1), "checkpoint/notes"]:
        folder.write(name, b"mine")
        assert "is in the way" in tfckpt("pull", source, folder).err
        assert folder.contents() == {name: b"mine"}
        folder.delete(name)
    (folder.path / "checkpoint").rmdir()
    lock = FileLock(folder.path)
    assert lock.try_acquire()
    assert "Another process is downloading" in tfckpt("pull", source, folder).err
    lock.release()
    assert tfckpt("pull", source, folder).status == 0
