"""What a save costs in reads and requests, and what becomes of parts damaged on the way."""

import pytest

from tests.publish.rig.memory_store import Garbling
from tests.publish.rig.world import Killed, Trap, at
from tfckpt_hooks.errors import TransientError
from tfckpt_hooks.formats import names
from tfckpt_hooks.runtime.clock import Clock
from tfckpt_hooks.runtime.threads import ThreadPool
from tfckpt_hooks.stage.open_shards import StagedShards
from tfckpt_hooks.storage import store
from tfckpt_hooks.storage.folder import FolderStore
from tfckpt_hooks.transfer.upload import Uploader

_SHARD = "data-00001-of-00002"
_PART = f"{_SHARD}.8-16"


def garbling(ending, times=1):
    left = iter(range(times))

    def hits(name):
        return name.endswith(ending) and next(left, None) is not None

    return lambda wire: Garbling(wire, hits)


def parts_sent(gate):
    writes = [o.name for o in gate.seen if o.kind == "write" and o.name.startswith(names.PARTS)]
    return [name.rpartition("/")[2] for name in writes]


def test_a_sound_upload_reads_each_staged_byte_once(world, monkeypatch):
    job, read, sizes = world.start(), store.read_file_range, []

    def counting(path, start, end):
        sizes.append(end - start)
        return read(path, start, end)

    staged = job.stage(10, part_size=8)
    monkeypatch.setattr(store, "read_file_range", counting)
    job.commit_next()
    assert sum(sizes) == staged.size


@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize("times", [1, 3])
def test_a_damaged_part_is_sent_again_and_no_other(world, caplog, early, times):
    gate = Trap()
    world.start(gate=gate, wrap=garbling(_PART, times)).save(10, part_size=8, early=early)
    assert world.oracle.whole(10)
    sent = parts_sent(gate)
    assert sent.count(_PART) == times + 1
    assert len(sent) == len(set(sent)) + times
    assert f"step 10: {_SHARD} was damaged on its way" in caplog.text


def test_a_damaged_part_whose_reply_was_lost_is_not_taken_for_sound(world):
    def lose_reply(operation):
        operation.apply()
        raise TransientError("connection reset")

    gate = Trap(at("write", _PART), lose_reply)
    world.start(gate=gate, wrap=garbling(_PART)).save(10, part_size=8)
    assert gate.sprung and world.oracle.whole(10)


def test_a_restart_replaces_a_damaged_part_that_a_dead_job_left(world):
    job = world.start(gate=Trap(at("write", f"{_SHARD}.16-24")), wrap=garbling(_PART))
    with pytest.raises(Killed):
        job.save(10, part_size=8)
    gate = Trap()
    assert world.start(gate=gate).resume.step == 10
    assert world.oracle.whole(10)
    assert [part for part in parts_sent(gate) if "data" in part] == [f"{_SHARD}.16-24", _PART]


def test_a_staged_file_that_rots_replaces_no_sound_part(world, caplog):
    job = world.start(wrap=garbling(_PART))
    staged = job.stage(10, part_size=8, early=True)
    (staged.save.folder / _SHARD).write_bytes(bytes(24))
    job.gate = Trap()
    job.commit_next()
    assert "step 10 was lost: its file data-00001-of-00002 fails its checksum" in caplog.text
    assert parts_sent(job.gate) == []
    assert "on its way" not in caplog.text


def test_a_damaged_part_is_found_among_more_than_one_compose_takes(world):
    world.start(wrap=garbling(f"{_SHARD}.70-71")).save(10, part_size=1, shard_size=100)
    assert world.oracle.whole(10)


def test_the_requests_between_the_last_part_and_the_commit(world):
    job = world.train(10)
    job.gate = gate = Trap()
    staged = job.stage(20, shard_count=1)
    job.commit_next()
    files = staged.files
    requests = [str(operation) for operation in gate.seen if not operation.on_disk]
    last_part = max(
        n for n, r in enumerate(requests) if r.endswith(tuple(f"-{f.size}" for f in files))
    )
    requests = [request.partition("/commit-")[0] for request in requests]
    assert requests[last_part + 1 : requests.index("write checkpoint")] == [
        f"stat {names.OWNER}",
        "stat checkpoint",
        f"write {staged.save.parts[:-1]}",
        "compose model.ckpt-20.data-00000-of-00001",
        "compose model.ckpt-20.meta",
        f"stat {names.OWNER}",
        "compose model.ckpt-20.index",
        f"stat {names.OWNER}",
    ]


def test_only_as_many_segments_are_joined_beforehand_as_one_compose_needs(world):
    gate = Trap()
    world.start(gate=gate).save(10, shard_count=8, joined=True, part_size=2, early=True)
    assert sorted(world.oracle.files(10)) == ["data-00000-of-00001", "index", "meta"]
    assert world.oracle.whole(10)
    joins = [o.name for o in gate.seen if o.kind == "compose" and o.name.startswith(names.PARTS)]
    assert sum("data" in name for name in joins) == 6  # They leave 6 + 2 * 12 objects.
    assert len(parts_sent(gate)) == len(set(parts_sent(gate)))


@pytest.mark.parametrize("has_manifest", [True, False])
@pytest.mark.parametrize("killed_at", ["-of-00001", "-20.index"])
@pytest.mark.parametrize(("count", "remote"), [(3, ()), (3, [1]), (3, [0, 2]), (40, range(1, 40))])
def test_a_restart_commits_segments_wherever_they_are(
    world, count, remote, killed_at, has_manifest
):
    job = world.train(10)
    folder = job.stage(20, remote, shard_count=count, joined=True, part_size=256).save.folder
    job.gate = Trap(at("compose", killed_at))
    with pytest.raises(Killed):
        job.commit_next()
    if not has_manifest:
        (folder / "manifest.json").write_bytes(b"")
    assert world.start().resume.step == 20
    assert world.oracle.whole(20)
    assert world.bucket.names(names.PARTS) == world.bucket.names(names.ASIDE) == []


def test_files_of_that_name_with_another_number_of_shards_are_set_aside(world):
    job = world.train(10)
    other = world.new_version(20)
    for suffix, data in other.files.items():
        world.bucket.put(f"{other.prefix}.{suffix}", data)
    job.save(20, joined=True)
    assert sorted(world.oracle.files(20)) == ["data-00000-of-00001", "index", "meta"]
    assert len(world.bucket.names(names.ASIDE)) == len(other.files)


def test_a_restore_reads_the_segments_that_are_still_on_this_disk(world):
    job, shards = world.train(10), StagedShards()
    job.stage(20, remote=[2], shard_count=3, joined=True)
    shards.keep_newest(world.host.stage)
    job.commit_next()
    name = "model.ckpt-20.data-00000-of-00001"
    info, data = world.bucket.stat(name), world.bucket.data[name]
    found = [shards.read(info, *span) for span in [(3, 9), (20, 48), (30, 40), (40, 49)]]
    shards.close()
    assert found == [data[3:9], data[20:48], data[30:40], None]


def test_a_folder_joins_all_parts_in_one_copy(world, tmp_path):
    staged = world.start().stage(10, shard_count=2, joined=True, part_size=1)
    uploader = Uploader(FolderStore(tmp_path / "run", Clock()), ThreadPool(Clock(), 0, ""), Clock())
    sources = uploader.finish(staged.save, staged.files[:2])
    assert [part.size for part in sources["data-00000-of-00001"]] == [1] * 48
