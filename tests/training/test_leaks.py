"""Long runs stay the size they began."""

import ctypes
import gc
import threading

import psutil
import pytest

from tests.training.support import (
    Listener,
    assert_exact,
    counter_model,
    estimator,
    eventually,
    train,
)
from tfckpt_hooks import RateLimit

pytestmark = pytest.mark.tensorflow

CHECKPOINT_BYTES = 2 * 2**20


def footprint():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # What glibc keeps of freed memory swings by 30 MiB.
    process = psutil.Process()
    return process.memory_info().rss, threading.active_count(), process.num_fds()


def our_threads():
    return [thread.name for thread in threading.enumerate() if thread.name.startswith("tfckpt")]


@pytest.mark.full
def test_200_saves_leave_memory_threads_and_descriptors_flat(bucket_dir):
    listener, samples = Listener(rate=RateLimit(max_concurrency=4, requests_per_second=None)), []

    def sample():
        listener.wait()
        samples.append(footprint())

    model = estimator(bucket_dir, counter_model(CHECKPOINT_BYTES // 8), every=1, keep=2)
    train(model, listener, 300, {100: sample, 300: sample})
    memory, threads, descriptors = (late - early for early, late in zip(*samples))
    assert memory < 3 * CHECKPOINT_BYTES  # Keeping each save would take 200.
    assert threads <= 2
    assert descriptors <= 3
    assert_exact(bucket_dir, [299, 300])


def test_train_leaves_no_thread_or_descriptor_behind(folder):
    model, listener = estimator(folder), Listener()
    train(model, listener, 1)
    _, _, descriptors = footprint()
    for last in range(2, 7):
        train(model, listener, last)
    eventually(lambda: not our_threads())
    assert footprint()[2] <= descriptors
