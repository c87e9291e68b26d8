"""Event files and the like, from memory through the stage to the bucket."""

import contextlib

import pytest

from tests.publish.rig.world import connect
from tfckpt_hooks import RetryPolicy
from tfckpt_hooks.errors import TransientError
from tfckpt_hooks.publish.appender import Appender
from tfckpt_hooks.publish.side_files import SideFiles
from tfckpt_hooks.runtime.clock import Clock
from tfckpt_hooks.stage.stage import Stage
from tfckpt_hooks.storage.disk import Disk
from tfckpt_hooks.storage.folder import FolderStore
from tfckpt_hooks.storage.gcs import GcsStore
from tfckpt_hooks.storage.gcs_client import GcsClient
from tfckpt_hooks.testing import Emulator, Fault, FaultPlan

WAYS = ["replaced", "billed", "deleted", "deleted_first", "refused"]
MIB = 2**20
QUICK = RetryPolicy(initial_delay=0.01, max_delay=0.02)


@pytest.fixture
def start(tmp_path, world):
    def start_job(*charge):
        stage, clock = Stage(tmp_path / "stage", Disk()), Clock()
        stage.create()
        connection = connect(world, FolderStore(tmp_path / "run", clock), clock)
        side_files = SideFiles(connection, stage, lambda: None, *charge)
        side_files.load()
        return side_files

    return start_job


def test_a_restart_sends_what_was_spooled_and_nothing_twice(start, tmp_path):
    job = start()
    job.append("eval/events", b"one ")
    job.spool()
    (first,) = (tmp_path / "stage/side").iterdir()
    job.send()
    first.write_bytes(b"one ")  # As if the job had died between sending and tidying up.
    job.append("eval/events", b"two")
    job.put("graph.pbtxt", b"graph")
    job.spool()

    start().send()
    assert (tmp_path / "run/eval/events").read_bytes() == b"one two"
    assert (tmp_path / "run/graph.pbtxt").read_bytes() == b"graph"
    assert not list((tmp_path / "stage/side").iterdir())


def test_with_a_full_stage_bytes_wait_in_memory(start, tmp_path):
    job = start(lambda size, force: force)
    job.append("events", b"one")
    job.put("config", b"old")
    job.put("config", b"new")
    job.spool()
    assert not list((tmp_path / "stage/side").iterdir())
    job.send()
    assert (tmp_path / "run/events").read_bytes() == b"one"
    assert (tmp_path / "run/config").read_bytes() == b"new"
    assert not job.has_unsent


def test_the_stage_keeps_a_copy_of_the_newest_gin_config(start, tmp_path):
    job = start()
    for text in (b"old", b"new"):
        job.put("operative_config.gin", text)
        job.send()
    assert (tmp_path / "stage/operative_config.gin").read_bytes() == b"new"


def test_events_go_on_in_a_new_file_if_theirs_is_deleted(start, tmp_path):
    job = start()
    job.append("events", b"one")
    job.send()
    (tmp_path / "run/events").unlink()
    job.append("events", b"two")
    job.send()
    assert [path.read_bytes() for path in (tmp_path / "run").glob("events*")] == [b"two"]


def test_that_new_file_is_then_appended_to(start, tmp_path):
    job = start()
    for data in (b"one", b"two", b"three"):
        (tmp_path / "run/events").unlink(missing_ok=True)
        job.append("events", data)
        job.send()
    assert [path.read_bytes() for path in (tmp_path / "run").glob("events*")] == [b"twothree"]


def test_a_held_file_stays_and_holds_no_other_up(world, caplog):
    job = world.start()
    world.oracle.unjudged = ("graph", "operative")
    world.bucket.infos["graph.pbtxt"] = world.bucket.put("graph.pbtxt", b"old")._replace(held=True)
    files = SideFiles(job.connection, world.host.stage, lambda: None)
    files.put("graph.pbtxt", b"new")
    files.put("operative_config.gin", b"new")
    files.send()
    assert [world.bucket.data[n] for n in ("graph.pbtxt", "operative_config.gin")] == [
        b"old",
        b"new",
    ]
    assert "is under a hold" in caplog.text and not files.has_unsent


@pytest.fixture
def bucket_where(tmp_path, world, monkeypatch):
    """Starts a bucket under soft delete. Returns it, and a function that starts a job there."""
    with contextlib.ExitStack() as stack:

        def start_bucket(way):
            features = {"soft_delete_seconds": 7 * 86400, "consumed_destination": way}
            emulator = stack.enter_context(Emulator(tmp_path / "gcs", name_interval=0, **features))
            for variable, value in emulator.environment().items():
                monkeypatch.setenv(variable, value)
            store = GcsStore("bucket", "run/", GcsClient(30, 1, None))
            stack.callback(store.close)
            stage = Stage(tmp_path / "stage", Disk())
            stage.create()

            def start_job():
                files = SideFiles(connect(world, store, Clock(), QUICK), stage, lambda: None)
                files.load()
                return files

            return emulator, start_job

        yield start_bucket


def events_in(emulator):
    names = emulator.names("gs://bucket/run/events")
    return [emulator.read(f"gs://bucket/{name}") for name in names]


@pytest.mark.parametrize("lost_replies", [0, 100])
@pytest.mark.parametrize("way", WAYS)
def test_no_way_of_treating_a_consumed_destination_costs_a_byte(bucket_where, way, lost_replies):
    emulator, start_job = bucket_where(way)
    job, sent = start_job(), b""
    emulator.set_faults(FaultPlan(Fault("lose_reply", rate=0.4, times=lost_replies), seed=1))
    for data in (b"one ", b"two ", b"three ", b"four"):
        job.append("events", data)
        job.send()
        sent += data
        assert events_in(emulator) == [sent]
    assert emulator.names("gs://bucket/run/") == ["run/events"]


@pytest.mark.parametrize("way", WAYS)
def test_what_an_append_adds_to_the_bill_does_not_grow_with_the_run(bucket_where, way):
    emulator, start_job = bucket_where(way)
    job, pieces = start_job(), [bytes([number]) * (MIB // 4) for number in range(24)]
    for piece in pieces:
        before = emulator.billable_bytes("gs://bucket/run/")
        job.append("events", piece)
        job.send()
        added = emulator.billable_bytes("gs://bucket/run/") - before
        assert added == len(piece) if way == "replaced" else added <= MIB + 3 * len(piece)
    assert b"".join(events_in(emulator)) == b"".join(pieces)


def test_without_a_stage_failed_sendings_leave_no_scratch_and_no_byte_twice(bucket_where):
    emulator, _ = bucket_where("replaced")
    appender, pieces = Appender("logs"), [bytes([number]) * (MIB // 4) for number in range(12)]
    faults = [Fault(action, rate=0.4, operations=["write"]) for action in ("lose_reply", "error")]
    emulator.set_faults(FaultPlan(*faults, seed=1))
    with contextlib.closing(GcsStore("bucket", "run/", GcsClient(30, 1, None))) as store:
        for piece in pieces:
            appender.append("events", piece)
            with contextlib.suppress(TransientError):
                appender.send_to(store)
        emulator.set_faults(None)
        appender.send_to(store)
    assert b"".join(events_in(emulator)) == b"".join(pieces)
    assert len(emulator.names("gs://bucket/run/")) == len(events_in(emulator)) > 1


def test_whole_records_are_dropped_while_too_much_waits_in_memory(tmp_path, caplog):
    appender, store = Appender("logs", memory_limit=5), FolderStore(tmp_path, Clock())
    for records in ([b"one ", b"two ", b"lost ", b"lost "], [b"three"]):
        for record in records:
            appender.append("events", record)
            appender.spool()
        appender.send_to(store)
        appender.spool()
    assert (tmp_path / "events").read_bytes() == b"one two three"
    assert caplog.text.count("Summaries for logs are being dropped") == 1


def test_a_restart_sends_nothing_twice_to_a_later_part(bucket_where, tmp_path):
    emulator, start_job = bucket_where("replaced")
    job = start_job()
    for data in (bytes(MIB), b"one ", b"two "):
        job.append("events", data)
        job.spool()
        (spooled,) = (tmp_path / "stage/side").iterdir()
        job.send()
    spooled.write_bytes(b"two ")  # As if the job had died between sending and tidying up.
    job.append("events", b"three")
    job.spool()
    start_job().send()
    assert events_in(emulator) == [bytes(MIB), b"one two three"]
