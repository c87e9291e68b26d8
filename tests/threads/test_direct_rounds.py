"""Route "direct" on two hosts. A host writes its shard in 1 s, and a gather takes 2 s."""

import pytest

from tests.threads.gates import down

HUGE = 10**10  # A gather of this is expected to take 81 s.


@pytest.fixture
def direct(start):
    return lambda **settings: start(route="direct", **settings)


def test_the_hosts_write_at_once_and_nothing_is_gathered(direct, caplog):
    job = direct()
    job.save(1)
    job.wait()
    assert (job.told("committed"), "Gathering" in caplog.text) == ([(1, "committed", 1)], False)


def test_only_the_shard_that_arrived_damaged_is_written_again(direct, caplog):
    job = direct()
    job.hosts[1].garbled = [0]
    job.save(1)
    job.wait()
    assert ([len(host.began) for host in job.hosts], "Gathering" in caplog.text) == ([1, 2], False)
    assert 2 <= job.now <= 3


def test_a_hung_host_is_gathered_after_two_minutes_and_then_at_once(direct, caplog):
    job = direct()
    job.hosts[1].seconds = {0: 10**6}
    job.save(1)
    job.save(2)
    job.wait()
    assert job.told("staged") == [(123.1, "staged", 1), (126.1, "staged", 2)]
    assert caplog.text.count("Gathering to the stage: shard 1 on host1.") == 2
    assert job.hosts[1].began == [0]


def test_a_write_that_ends_during_the_gather_counts(world, direct):
    job = direct(staging_seconds=50)
    job.hosts[1].seconds = {0: 130}
    job.save(1)
    job.wait()
    assert job.told("staged") == [(130, "staged", 1)]


def test_in_an_outage_no_host_begins_a_write(world, direct):
    job = direct()
    job.gate = down(world, 100)
    job.save(1)
    job.saver.wait_until_staged()
    assert (job.told("staged"), job.hosts[0].began) == ([(2.5, "staged", 1)], [])


@pytest.mark.parametrize(("shard_bytes", "gathers"), [(1000, True), (HUGE, False)])
def test_after_sigterm_a_gather_begins_late_and_only_if_it_can_finish(
    direct, caplog, shard_bytes, gathers
):
    job = direct(shard_bytes=shard_bytes)
    job.hosts[1].seconds = {0: 24}
    job.receive_sigterm()
    job.save_and_exit(1)
    assert "Gathering" in caplog.text if gathers else "Gathering" not in caplog.text
    assert job.told("committed") == [
        (pytest.approx(23.5 if gathers else 24, abs=0.11), "committed", 1)
    ]


def test_after_sigterm_a_host_that_is_still_busy_is_asked_once_it_is_free(direct):
    job = direct(shard_bytes=HUGE)
    job.hosts[1].seconds = {0: 1010}
    job.save(1)
    job.wait()
    job.gather.seconds = 81
    job.run_until(1005)
    job.receive_sigterm()
    job.save_and_exit(2)
    assert (job.hosts[1].began, job.told("committed")[-1]) == ([0, 1010], (1011, "committed", 2))
