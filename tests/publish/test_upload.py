"""What a save costs in reads and requests, and what becomes of parts damaged on the way."""

import pytest

from tests.publish.rig.memory_store import Garbling
from tests.publish.rig.world import Killed, Trap, at
from tfckpt_hooks.errors import TransientError
from tfckpt_hooks.formats import names
from tfckpt_hooks.storage import store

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
