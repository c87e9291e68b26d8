import shutil
import sys

import pytest

from tests.entry_points.launcher import ROOT
from tests.packaging.environment import run


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    """The working tree, committed to a new repository, so that builds leave nothing in this one."""
    copy = tmp_path_factory.mktemp("source") / "repository"
    litter = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")
    shutil.copytree(ROOT, copy, symlinks=True, ignore=litter)
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=Copy"]):
        run(*git, *arguments, cwd=copy)
    return copy


@pytest.fixture(scope="session")
def dist(repository):
    """`build` makes the wheel from the sdist, so what the wheel holds, both hold."""
    run(sys.executable, "-m", "build", cwd=repository)
    return repository / "dist"


@pytest.fixture
def wheel(dist):
    return str(next(dist.glob("*.whl")))


@pytest.fixture
def sdist(dist):
    return str(next(dist.glob("*.tar.gz")))


@pytest.fixture
def git_url(repository):
    return f"git+{repository.as_uri()}"
