"""The bucket that the proofs run on is held to the same contract as the real stores."""

import pytest

from tests.publish.rig.memory_store import MemoryStore
from tests.storage.test_contract import *  # noqa: F403


@pytest.fixture
def store():
    return MemoryStore(page_size=5)
