import json
import uuid
from typing import NamedTuple

import pytest

from tests.cli.runs import Bucket, Folder
from tfckpt_hooks.cli.main import run
from tfckpt_hooks.testing import Emulator


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture(autouse=True)
def staging_dir(tmp_path, monkeypatch):
    """The default staging_dir. Also keeps the search for credentials from leaving the test."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "no-such-key.json"))
    return tmp_path / "state" / "tfckpt-hooks"


@pytest.fixture
def tfckpt(capsys):
    def call(*arguments):
        capsys.readouterr()
        status = run([str(argument) for argument in arguments])
        return Result(status, *capsys.readouterr())

    return call


@pytest.fixture(scope="session")
def shared_emulator(tmp_path_factory):
    # Small pages, so that nearly every listing in these tests runs past one.
    with Emulator(tmp_path_factory.mktemp("gcs"), page_size=5, name_interval=0) as emulator:
        yield emulator


@pytest.fixture
def bucket(shared_emulator, monkeypatch):
    for variable, value in shared_emulator.environment().items():
        monkeypatch.setenv(variable, value)
    shared_emulator.requests(clear=True)
    yield Bucket(shared_emulator, f"run{uuid.uuid4().hex[:8]}x")
    shared_emulator.set_faults(None)


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path / "run")


@pytest.fixture
def source(tmp_path):
    return Folder(tmp_path / "source")


@pytest.fixture(params=["folder", "bucket"])
def place(request):
    return request.getfixturevalue(request.param)
