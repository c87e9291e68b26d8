import pytest

from tests.publish.rig.volatile_disk import scratch_folder
from tests.publish.rig.world import World


@pytest.fixture
def world():
    """Its oracle judges every change to the bucket, whatever else a test asserts."""
    with scratch_folder() as folder:
        yield World(folder)
