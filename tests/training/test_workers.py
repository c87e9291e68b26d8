"""Routes "gather" and "direct", on worker processes that cannot see the stage."""

import collections
import re

import pytest
import tensorflow.compat.v1 as tf

from tests.training.support import (
    HOSTS_READ,
    OUTAGE,
    Listener,
    assert_exact,
    counter_model,
    eventually,
    input_fn,
    quick_retry,
    train,
)
from tests.training.test_contents import contents, every_kind
from tfckpt_hooks import CheckpointError, RateLimit
from tfckpt_hooks.storage.pacing import Pacer
from tfckpt_hooks.testing import Fault, FaultPlan
from tfckpt_hooks.training.routes import choice as route_choice

pytestmark = [pytest.mark.tensorflow, pytest.mark.oldest_stack]

WORKER_WRITES = {"client": "tensorflow", "operations": ["write"]}


@pytest.fixture
def pod(cluster, bucket_dir):
    return cluster.estimator(bucket_dir, counter_model(devices=cluster.devices))


def attempts(emulator, step):
    """How often each shard of `step` was begun by its worker."""
    names = (request.name or "" for request in emulator.requests())
    found = {
        m.groups()
        for m in (re.search(rf"/{step}-\w+/shard([\d.]+)-try(\d+)", n) for n in names)
        if m
    }
    return collections.Counter(shard for shard, _ in found)


def shards_sent_by_the_client(emulator):
    sent = (r.name for r in emulator.requests() if (r.client, r.operation) == ("http", "write"))
    found = (re.search(r"parts/(\d+)-\w+/data-(\d+)", name) for name in sent)
    return {(int(match[1]), int(match[2])) for match in found if match}


def test_the_workers_really_cannot_write_to_the_stage(cluster, hidden_stage):
    model = cluster.estimator(str(hidden_stage / "stock"), counter_model(devices=cluster.devices))
    with pytest.raises((tf.errors.OpError, ValueError)):
        model.train(input_fn, max_steps=1)


def test_auto_gathers_a_small_remote_state_and_resumes(pod, bucket_dir, hidden_stage, log):
    assert train(pod, Listener(staging_dir=hidden_stage), 3) == [1, 2, 3]
    assert train(pod, Listener(staging_dir=hidden_stage), 5) == [4, 5]
    assert 'route "gather"' in log.text
    assert_exact(bucket_dir, [0, 2, 3, 5])


def test_auto_goes_direct_for_a_large_one_and_no_name_is_shared(
    pod, bucket_dir, hidden_stage, emulator, log
):
    picks = [
        route_choice.choose_route("auto", "grpc://x", [mib * 2**20] * hosts, True, RateLimit())[0]
        for hosts, mib in [(1, 1024), (4, 16), (4, 128), (1, 3000)]
    ]
    assert picks == ["gather", "gather", "direct", "direct"]
    small = {"most_to_gather": 1000}
    train(pod, Listener(small, staging_dir=hidden_stage), 4)
    assert re.search(r'route "direct" \(.* lives on remote workers', log.text)
    assert not shards_sent_by_the_client(emulator)
    by_workers = [r.name for r in emulator.requests() if r.client == "tensorflow" and r.bytes_in]
    assert all(re.search(r"/shard\d+-try1-piece0\.|/events", name) for name in by_workers)
    markers = (r.name for r in emulator.requests() if r.operation == "write" and r.name[-1] == "/")
    assert not [name for name in markers if ".tfckpt" in name]
    assert_exact(bucket_dir, [0, 2, 4])
    assert not emulator.names(f"{bucket_dir}/.tfckpt/parts")


def test_route_local_is_refused_for_remote_variables(pod):
    with pytest.raises(CheckpointError, match=r'route="local" cannot work'):
        train(pod, Listener(route="local"), 2)


@pytest.mark.parametrize(
    ("route", "sharded"), [("gather", True), ("direct", True), ("direct", False)]
)
def test_remote_tensors_of_every_kind_equal_a_stock_save(
    cluster, bucket_dir, hidden_stage, emulator, tmp_path, route, sharded
):
    small = {"least_direct_piece": 300}  # So that tensors are cut.

    def spread():
        def by_name(op):
            is_slice = re.search(r"split/part_(\d)", op.name)
            return cluster.devices[int(is_slice[1]) if is_slice else 1]

        with tf.device(by_name):
            scaffold = every_kind()["scaffold"]
        saver = tf.train.Saver(sharded=sharded)
        return {"scaffold": tf.train.Scaffold(saver=saver, copy_from_scaffold=scaffold)}

    stock = cluster.estimator(str(tmp_path / "stock"), counter_model(extra=spread))
    stock.train(input_fn, max_steps=2)
    model = cluster.estimator(bucket_dir, counter_model(extra=spread))
    train(model, Listener(small, route=route, staging_dir=hidden_stage), 2)
    emulator.download(bucket_dir, tmp_path / "ours")
    assert contents(f"{tmp_path}/ours/model.ckpt-2") == contents(f"{tmp_path}/stock/model.ckpt-2")
    assert bool(shards_sent_by_the_client(emulator)) == (route == "gather")


def test_a_piece_damaged_on_the_way_is_written_again_and_no_other(cluster, bucket_dir, emulator):
    """Of one variable, in more pieces than a compose takes."""
    small = {"least_direct_piece": 1000}
    damage = Fault("flip_byte", name=r"/2-\w+/shard1-try1-piece5\.data", **WORKER_WRITES)
    emulator.set_faults(FaultPlan(damage))
    model = cluster.estimator(bucket_dir, counter_model(20_480, cluster.devices[1:2]))
    train(model, Listener(small, route="direct", rate=RateLimit(connections_per_host=40)), 2)
    names = (request.name or "" for request in emulator.requests())
    written = {
        m.groups() for m in (re.search(r"/2-\w+/shard1-try(.)-piece(\d+)", n) for n in names) if m
    }
    assert written == {("1", str(piece)) for piece in range(40)} | {("2", "5")}
    assert_exact(bucket_dir, [0, 2])


def test_a_host_writes_over_as_many_connections_as_are_allowed(cluster, bucket_dir, emulator):
    small = {"most_spooled": 3000}
    stall = Fault("stall", name=r"/2-\w+/shard1-.*data", **WORKER_WRITES)
    emulator.set_faults(FaultPlan(stall))
    model = cluster.estimator(bucket_dir, counter_model(3072, cluster.devices[1:2]))
    listener, stalled = Listener(small, route="direct", rate=RateLimit(connections_per_host=3)), []

    def count_stalled():
        eventually(lambda: sum(bool(r.fault) for r in emulator.requests()) >= 3)
        listener.wait(1)
        stalled.extend(request for request in emulator.requests() if request.fault)
        emulator.set_faults(None)

    train(model, listener, 3, {3: count_stalled})
    assert len(stalled) == 3
    assert_exact(bucket_dir, [0, 2, 3])


def test_the_rate_limit_bounds_hosts_and_bytes(pod, emulator, monkeypatch):
    spent, spend = [], Pacer.spend_bytes
    monkeypatch.setattr(
        Pacer, "spend_bytes", lambda p, n: (spent.append((p._bytes, n)), spend(p, n))
    )
    rate = RateLimit(max_concurrency=1, bytes_per_second="1 MB/s")
    train(pod, Listener(route="direct", rate=rate, save_graph=False), 1)
    names = (r.name or "" for r in emulator.requests() if r.client == "tensorflow")
    order = [m[0] for m in (re.search(r"/1-\w+/shard\d", name) for name in names) if m]
    assert len(set(order)) == 4  # The global step has a shard of its own, as with stock.
    assert order == sorted(order, key=order.index), "two hosts wrote at once"
    assert sum(size == 4000 for _, size in spent) == 2 * 3
    assert len({schedule for schedule, _ in spent}) == 1, (
        "the client and the hosts had a limit each"
    )


@pytest.mark.parametrize("snapshot", [True, False])
def test_in_an_outage_shards_are_gathered_and_training_goes_on(
    pod, bucket_dir, hidden_stage, emulator, log, snapshot
):
    listener = Listener(route="direct", staging_dir=hidden_stage, snapshot=snapshot)

    def fail_bucket():
        listener.wait()
        emulator.set_faults(OUTAGE)

    trained = train(pod, listener, 8, {1: fail_bucket, 7: lambda: emulator.set_faults(None)})
    assert trained == list(range(1, 9))
    assert "step 2: the bucket is failing. Gathering" in log.text
    assert_exact(bucket_dir, [0, 2, 4, 6, 8])


@pytest.mark.full
def test_a_slow_worker_is_named_and_its_late_write_does_no_harm(pod, bucket_dir, emulator, log):
    emulator.set_faults(FaultPlan(Fault("trickle", name=r"/2-\w+/shard1-", **WORKER_WRITES)))
    listener = Listener(route="direct", retry=quick_retry(deadline=12))

    def let_it_finish():
        listener.wait()
        emulator.set_faults(None)
        late = f"{bucket_dir}/.tfckpt/parts/2-"
        eventually(
            lambda: any(name.endswith("shard1-try1-piece0.index") for name in emulator.names(late))
        )

    train(pod, listener, 6, {5: let_it_finish})
    assert re.search(r"no shard has arrived .*: shard 1 on /job:worker/task:0\.", log.text)
    assert (2, 1) in shards_sent_by_the_client(emulator)
    assert_exact(bucket_dir, [0, 2, 4, 6])
    assert not emulator.names(f"{bucket_dir}/.tfckpt/parts")


def test_workers_without_permission_fall_back_with_a_warning(pod, bucket_dir, emulator, log):
    emulator.set_faults(FaultPlan(Fault("error", status=403, client="tensorflow", name="tfckpt")))
    train(pod, Listener(route="direct"), 2)
    assert log.text.count("RESTORES MAY FAIL TOO") >= 1
    assert {(0, 1), (2, 1)} <= shards_sent_by_the_client(emulator)
    assert_exact(bucket_dir, [0, 2])

    emulator.set_faults(FaultPlan(Fault("error", status=403, client="tensorflow", name=r"\.data")))
    with pytest.raises(CheckpointError, match="restore with their own identity"):
        train(pod, Listener(HOSTS_READ), 4)


def test_one_refusal_is_only_retried(pod, bucket_dir, emulator):
    fault = Fault("error", status=401, name=r"/0-\w+/shard2-try1-", **WORKER_WRITES)
    emulator.set_faults(FaultPlan(fault))
    train(pod, Listener(route="direct"), 2)
    assert attempts(emulator, 0)["2"] == 2
    assert not shards_sent_by_the_client(emulator)


@pytest.mark.full
def test_hung_writes_do_not_pile_up_on_a_host(cluster, bucket_dir, emulator):
    small = {"direct_segment": 1000}
    emulator.set_faults(FaultPlan(Fault("stall", name=r"/[24]-\w+/shard", **WORKER_WRITES)))
    model = cluster.estimator(bucket_dir, counter_model(devices=[cluster.devices[1]] * 12))
    listener = Listener(small, route="direct", retry=quick_retry(deadline=12))
    train(model, listener, 6, {6: lambda: (listener.wait(), emulator.set_faults(None))})
    assert len(attempts(emulator, 0)) == 13
    assert len(attempts(emulator, 2)) == 2  # One on that host, and the global step's.
    assert not attempts(emulator, 4)
    assert_exact(bucket_dir, [0, 2, 4, 6])
