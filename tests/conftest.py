import os

import pytest

from tests import trust

os.environ["NO_GCE_CHECK"] = "true"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")
# TensorFlow reads these as it loads. Its own client would spend 197 s on each failing request.
os.environ["GCS_RETRY_CONFIG_INIT_DELAY_TIME_US"] = "10000"
os.environ["GCS_RETRY_CONFIG_MAX_DELAY_TIME_US"] = "100000"
os.environ["GCS_RETRY_CONFIG_MAX_RETRIES"] = "3"
os.environ["TF_NUM_INTEROP_THREADS"] = "8"  # For the feeds of a pretend TPU in this process.
trust.prepare()


@pytest.fixture(autouse=True)
def private_default_stage(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
