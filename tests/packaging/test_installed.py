"""The package as users get it."""

import contextlib
import zipfile
from pathlib import Path

import pytest

from tests.entry_points.launcher import ROOT, Launcher
from tests.entry_points.main_job import assert_nothing_was_lost, train_through_outage
from tests.entry_points.tiny_t5 import OLD_T5, needs_t5
from tests.packaging.environment import Environment, run
from tfckpt_hooks.testing import Emulator

pytestmark = pytest.mark.needs_index
full = pytest.mark.full

# What only this package brings into a T5 environment.
OUR_NEEDS = {"cramjam", "google_crc32c"}


def test_the_wheel_holds_the_whole_package_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
        modules = {str(path.relative_to(ROOT)) for path in ROOT.glob("tfckpt_hooks/**/*.py")}
        gin_files = {f"tfckpt_hooks/{path.name}": path for path in ROOT.glob("gin/*.gin")}
        assert names == {*modules, *gin_files, "tfckpt_hooks/py.typed"}
        for name, path in gin_files.items():
            assert archive.read(name) == path.read_bytes()


@needs_t5
@pytest.mark.tensorflow
@pytest.mark.parametrize(
    ("source", "named_by"),
    [
        ("wheel", "package_path"),
        pytest.param("sdist", "gin-path", marks=full),
        pytest.param("git_url", "gin-path", marks=full),
    ],
)
def test_an_installed_copy_runs_the_main_job(request, tmp_path, source, named_by):
    environment = Environment(tmp_path / "venv")
    environment.pip("install", request.getfixturevalue(source))
    package = environment.site_packages / "tfckpt_hooks"
    where = "import tfckpt_hooks; print(tfckpt_hooks.__path__[0])"
    assert Path(run(environment.python, "-c", where, cwd=tmp_path).strip()) == package

    gin_file = run(environment.folder / "bin" / "tfckpt", "gin-path", cwd=tmp_path).strip()
    assert Path(gin_file) == package / "staged_gcs.gin"
    if named_by == "package_path" and not OLD_T5:  # gin 0.3 does not look inside packages.
        gin_file = "tfckpt_hooks/staged_gcs.gin"

    model_dir = "gs://bucket/t5"
    with Emulator(tmp_path / "gcs", name_interval=0) as emulator:
        flag = f"--gin_file={gin_file}"
        output = train_through_outage(emulator, model_dir, flag, tmp_path, environment.python)
        with contextlib.closing(Launcher(emulator, [], tmp_path)) as launcher:
            assert_nothing_was_lost(output, emulator, launcher, model_dir)


@full
@needs_t5
def test_installing_into_a_t5_stack_changes_nothing_else(wheel, tmp_path):
    assert Environment(tmp_path / "venv").would_install(wheel) == {"tfckpt-hooks"}


@full
@needs_t5
def test_what_a_t5_stack_lacks_is_added_without_upgrading_it(wheel, tmp_path):
    environment = Environment(tmp_path / "venv", hidden=OUR_NEEDS)
    assert environment.would_install(wheel) == {"tfckpt-hooks", "cramjam", "google-crc32c"}
