import contextlib

import pytest

from tests.publish.rig.scheduler import Scheduler
from tests.publish.rig.volatile_disk import scratch_folder
from tests.publish.rig.world import World
from tests.threads.trainer import Trainer


@pytest.fixture
def world():
    with scratch_folder() as folder, contextlib.closing(Scheduler()) as clock:
        world = World(folder, clock)
        yield world
        world.host.stage.unlock()


@pytest.fixture
def start(world):
    """Starts a job at time 0. Requests take no time, unless its gate says so."""

    def start_job(**settings):
        trainer = Trainer(world, **settings)
        trainer.open_session()
        return trainer

    return start_job
