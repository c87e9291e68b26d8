import contextlib
import uuid

import pytest

from tests.entry_points.launcher import Launcher
from tests.entry_points.tiny_t5 import HAS_T5, OURS, TINY, t5
from tests.training.pod import data
from tfckpt_hooks.testing import Emulator


@pytest.fixture(scope="session")
def lasting_emulator(tmp_path_factory):
    """Without the per-name limit, which TensorFlow's own writes keep running into."""
    with Emulator(tmp_path_factory.mktemp("gcs"), name_interval=0) as emulator:
        data.upload(emulator)
        yield emulator


@pytest.fixture
def emulator(lasting_emulator):
    lasting_emulator.requests(clear=True)
    yield lasting_emulator
    lasting_emulator.set_faults(None)


@pytest.fixture(scope="session")
def launcher(lasting_emulator, tmp_path_factory):
    modules = ["tensorflow.compat.v1", "google.auth.transport.requests"]
    if HAS_T5:
        modules += ["t5.models.mesh_transformer", "t5.data.mixtures"]
    scratch = tmp_path_factory.mktemp("jobs")
    with contextlib.closing(Launcher(lasting_emulator, modules, scratch)) as launcher:
        yield launcher


@pytest.fixture
def model_dir(emulator):
    return f"gs://bucket/{uuid.uuid4().hex[:8]}"


@pytest.fixture(scope="session")
def our_run(launcher):
    """The tiny T5 after 20 steps through our gin file. Tests leave its checkpoints alone."""
    launcher.run(*t5("gs://bucket/ours", TINY, OURS))
    return "gs://bucket/ours"
