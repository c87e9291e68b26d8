import pytest

from tests.testing.client import Client
from tfckpt_hooks.testing import Emulator


@pytest.fixture(scope="package")
def shared_emulator(tmp_path_factory):
    with Emulator(tmp_path_factory.mktemp("gcs"), name_interval=0, page_size=10) as emulator:
        yield emulator


@pytest.fixture
def emulator(shared_emulator):
    """One process serves most tests, and is made healthy and empty for each."""
    shared_emulator.set_faults(None)
    shared_emulator.requests(clear=True)
    for name in shared_emulator.names("gs://bucket"):
        shared_emulator.delete(f"gs://bucket/{name}")
    return shared_emulator


@pytest.fixture
def client(emulator):
    with Client(emulator) as client:
        yield client
