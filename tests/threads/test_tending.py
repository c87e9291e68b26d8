"""The heartbeat, timed saves and divergence, in virtual time. Staging takes 2 s."""

import logging

import pytest

from tests.publish.rig.memory_store import Wire
from tests.publish.rig.scheduler import ProcessClock
from tests.publish.rig.world import connect
from tests.threads.gates import down
from tfckpt_hooks import CheckpointError, Retention, RetryPolicy
from tfckpt_hooks.events import JobEnded
from tfckpt_hooks.formats import names, records
from tfckpt_hooks.formats.state import UnscheduledSave
from tfckpt_hooks.operations.status import Alerts, read_status, request_save
from tfckpt_hooks.policy.retention import SaverRetention
from tfckpt_hooks.publish.heartbeat import HeartbeatWriter
from tfckpt_hooks.publish.save_requests import SaveRequests
from tfckpt_hooks.run.reader import RunReader
from tfckpt_hooks.run.scores import add_scores
from tfckpt_hooks.run.writer import take_over


def elsewhere(world, gate=lambda operation: operation.apply()):
    retry = RetryPolicy(deadline=20, max_delay=1)
    connection = connect(world, Wire(world.bucket, gate), ProcessClock(world.clock), retry)
    return connection, RunReader(connection.store)


def beating(job):
    job.world.oracle.unjudged = (names.STATUS,)
    job.progress.has_begun = True
    heartbeat = HeartbeatWriter(
        job.connection, job.world.host.stage, job.queue, job.publisher, job.progress
    )
    job.connection.events.tell_of_retries(heartbeat.describe_stakes)
    heartbeat.start(None)


def test_a_killed_job_is_silent_once_its_heartbeat_is_overdue(world, start):
    job = start()
    beating(job)
    job.save(5)
    job.progress.current_step = 9
    job.run_until(31)
    job.clock.cancel()
    for time, state in [(32, "running"), (149, "running"), (151, "silent")]:
        job.run_until(time)
        status = read_status(*elsewhere(world), None)
        assert (status.state, status.step, status.steps_at_risk) == (state, 9, 4)
        assert status.ok == (state == "running")


@pytest.mark.parametrize(
    ("activity", "outage", "stalled_at"),
    [("training", 0, 255), ("saving", 0, None), ("training", 300, 495), ("evaluating", 0, None)],
)
def test_a_job_has_stalled_once_its_step_stands_still_without_excuse(
    world, start, activity, outage, stalled_at
):
    job = start(retry=RetryPolicy(max_delay=1))
    beating(job)
    job.progress.begin("training")
    for step in range(1, 61):
        job.progress.current_step = step
        job.run_until(step + 0.5)
    job.progress.begin(activity)
    job.gate = down(world, outage)
    for time, state in [(-31, "running"), (1, "stalled" if stalled_at else "running")]:
        job.run_until((stalled_at or 400) + time)
        status = read_status(*elsewhere(world), None)
        assert (status.state, status.ok) == (state, state == "running")
    impatient = read_status(*elsewhere(world), None, Alerts(hang_timeout=60))
    assert impatient.ok == (activity == "evaluating")


def test_a_job_that_was_taken_over_leaves_the_heartbeat_alone(world, start):
    job = start()
    beating(job)
    job.run_until(1)
    connection, reader = elsewhere(world)
    take_over(reader, connection)
    job.connection.events.publish(JobEnded("failed", "taken_over"))
    assert reader.heartbeat().state == "running"


@pytest.mark.parametrize("skew", [0, -3600, 3600])
def test_the_next_job_claims_only_what_was_heard_and_escapes_it(world, start, caplog, skew):
    beat = records.Heartbeat("running", "vm\x1b[2J\n", 1, 0, step=20)
    world.bucket.put(names.STATUS, records.serialize_heartbeat(beat))
    job = start()
    job.clock.time = lambda: world.clock.now + skew
    job.run_until(300)
    beating(job)
    job.run_until(301)
    assert r"on vm\x1b[2J\n, did not end cleanly. It had reached at least step 20" in caplog.text
    assert "last heard from 5 min ago" in caplog.text


def test_a_request_for_a_save_is_for_the_job_that_was_running(world, start):
    job, (connection, reader) = start(), elsewhere(world)
    beating(job)
    world.oracle.unjudged += (names.REQUESTS,)
    job.run_until(1)
    successor = elsewhere(world)
    world.clock.call_later(5, job.clock.cancel)
    world.clock.spawn(lambda: (world.clock.sleep(10), take_over(*reversed(successor))))
    with pytest.raises(CheckpointError, match="was replaced before"):
        request_save(connection, reader, None, wait=True)
    requests = SaveRequests(connection.store, connection.clock, lambda: None)
    world.clock.spawn(requests.run)
    job.run_until(20)
    assert (requests.take(int), world.bucket.names(names.REQUESTS)) == (False, [])
    request_save(connection, reader, None, wait=False)
    job.run_until(30)
    assert requests.take(int)


def test_an_outage_is_told_with_its_stakes_and_the_stage_answers_for_the_bucket(world, start):
    job = start(retry=RetryPolicy(deadline="1h", max_delay=1))
    beating(job)
    job.save(5)
    job.run_until(10)
    job.gate = down(world, 10**6)
    job.save(8)
    job.run_until(620)
    message = [event.message for event in world.events if event.kind == "retrying"][-1]
    assert "lasted 10 min. The last committed step is 5, with 3 steps at risk." in message
    assert "The stage has room for" in message and "The deadline is in 50 min." in message
    assert names.OURS not in message
    status = read_status(*elsewhere(world, job.gate), world.host.stage)
    assert (status.state, status.step, status.committed_step) == ("running", 8, 5)
    assert "unavailable" in status.unreachable


def test_timed_saves_take_the_room_of_one_in_the_run_and_of_two_in_the_stage(world, start):
    job = start(keep=2)
    for step in range(1, 10):
        job.saver.unscheduled = None if step in (1, 2) else UnscheduledSave(2, timed=True)
        job.gate = down(world, 100) if step == 5 else job.gate
        job.save(step)
        job.run_until(10 * step)
    assert len(job.queue.steps) == 2
    job.run_until(300)
    assert world.oracle.steps() == [1, 2, 9]


def test_finite_steps_are_committed_before_a_diverged_one_is_kept_aside(world, start):
    job = start()
    job.gate, job.session.diverged = down(world, 50), [3]
    for step in (1, 2, 3):
        job.save(step)
    with pytest.raises(CheckpointError, match="step 3 has NaN or infinity in w"):
        job.save(4)
    job.background.drain()
    assert [event[1:] for event in job.told("committed", "set_aside")] == [
        ("committed", 2),
        ("committed", 1),
        ("set_aside", 3),
    ]
    assert world.oracle.steps() == [1, 2]


def test_a_dead_evaluator_costs_twenty_checkpoints_and_a_misspelt_metric_is_told(
    world, start, caplog
):
    caplog.set_level(logging.WARNING)
    job, (connection, reader) = start(), elsewhere(world)
    world.oracle.unjudged = (names.METRICS,)
    job.publisher.retention = SaverRetention(
        2, rules=Retention(keep_best=1, metric="los", mode="min")
    )
    for step in range(1, 31):
        job.save(step)
        job.run_until(10 * step)
        if step == 1:
            add_scores(connection.store, reader, reader.find("model.ckpt-1"), {"loss": 1})
    assert world.oracle.steps() == list(range(9, 31))
    assert world.bucket.names(names.METRICS) == []
    assert "No checkpoint has a score named 'los'. There are: loss." in caplog.text
    assert "far behind, or dead: 20 checkpoints" in caplog.text
