import contextlib
import uuid

import pytest

from tests.storage.support import TOKEN, FakeCredentials
from tfckpt_hooks.storage.gcs import GcsStore
from tfckpt_hooks.storage.gcs_client import GcsClient
from tfckpt_hooks.testing import Emulator


@pytest.fixture(scope="package")
def shared_emulator(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gcs")
    with Emulator(folder, name_interval=0, page_size=5, tokens=[TOKEN]) as emulator:
        yield emulator


@pytest.fixture
def emulator(shared_emulator, monkeypatch):
    shared_emulator.set_faults(None)
    shared_emulator.requests(clear=True)
    for variable, value in shared_emulator.environment().items():
        monkeypatch.setenv(variable, value)
    return shared_emulator


@pytest.fixture
def connect(emulator):
    """Opens a bare GcsStore on this test's own prefix."""
    prefix = f"run é+{uuid.uuid4().hex}/"
    with contextlib.ExitStack() as stores:

        def connect(bucket="bucket", stall_timeout=30, user_project=None, credentials=None):
            credentials = credentials or FakeCredentials(TOKEN)
            store = GcsStore(bucket, prefix, GcsClient(stall_timeout, 8, user_project, credentials))
            stores.callback(store.close)
            return store

        yield connect


@pytest.fixture(params=["http", "tls"])
def transport(request, emulator, monkeypatch):
    """For "tls" the client asks for Google's host name, and the emulator answers as its proxy."""
    if request.param == "tls":
        monkeypatch.delenv("STORAGE_EMULATOR_HOST")
    return request.param
