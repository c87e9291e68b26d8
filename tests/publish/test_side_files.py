"""Event files and the like, from memory through the stage to the bucket."""

import pytest

from tests.publish.rig.world import connect
from tfckpt_hooks.publish.side_files import SideFiles
from tfckpt_hooks.runtime.clock import Clock
from tfckpt_hooks.stage.stage import Stage
from tfckpt_hooks.storage.disk import Disk
from tfckpt_hooks.storage.folder import FolderStore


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
