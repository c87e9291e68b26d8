import functools
import importlib.util
import logging
import uuid

import pytest

from tests import trust
from tests.training.pod import data
from tfckpt_hooks.testing import Emulator

if importlib.util.find_spec("tensorflow_estimator") is None:
    collect_ignore_glob = ["*test_*.py"]


@pytest.fixture(scope="session")
def shared_emulator(tmp_path_factory):
    """Without the per-name limit, which TensorFlow's own writes keep running into."""
    with Emulator(tmp_path_factory.mktemp("gcs"), name_interval=0) as emulator:
        data.upload(emulator)
        yield emulator


@pytest.fixture
def emulator(shared_emulator, monkeypatch):
    for variable, value in shared_emulator.environment().items():
        monkeypatch.setenv(variable, value)
    shared_emulator.requests(clear=True)
    with trust.trusting(shared_emulator):
        yield shared_emulator
        shared_emulator.set_faults(None)


@pytest.fixture
def bucket_dir(emulator):
    """A new name each time, since TensorFlow caches what it saw under the last."""
    return f"gs://bucket/{uuid.uuid4().hex[:8]}"


@pytest.fixture
def folder(tmp_path):
    return str(tmp_path / "run")


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "tfckpt_hooks")
    return caplog


@pytest.fixture(scope="session")
def hidden_stage(tmp_path_factory):
    """A staging folder that the workers of a `Cluster` cannot see."""
    return tmp_path_factory.mktemp("hidden")


@pytest.fixture(scope="session")
def cluster(shared_emulator, hidden_stage):
    from tests.training.cluster import Cluster

    with Cluster(shared_emulator, hidden_stage, tasks=3) as running:
        yield running


def _tpu_estimator(addresses, model_dir, listener, **options):
    from tests.training.pod import model
    from tfckpt_hooks import attach

    estimator = model.tpu_estimator(addresses, model_dir, **options)
    if listener is not None:
        attach(estimator, listener)
    return estimator


@pytest.fixture
def tpu(cluster, bucket_dir):
    """Makes a TPUEstimator with `use_tpu=True` on three hosts, saving through `listener`."""
    yield functools.partial(_tpu_estimator, cluster.addresses, bucket_dir)
    cluster.thaw(2)


@pytest.fixture
def tpu_vm(bucket_dir):
    """Like `tpu`, with everything in this process."""
    return functools.partial(_tpu_estimator, [], bucket_dir)
