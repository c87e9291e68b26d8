"""The manual keeps up with the product."""

import dataclasses
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tfckpt_hooks

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "name", ["StagedCheckpointListener", "RetryPolicy", "RateLimit", "Retention"]
)
def test_every_setting_is_in_the_reference_with_its_default(name):
    reference = (ROOT / "docs/settings.md").read_text()
    _, *settings = inspect.signature(getattr(tfckpt_hooks, name).__init__).parameters.values()
    assert len(settings) >= 3
    for setting in settings:
        default = repr(setting.default).replace("'", '"')
        assert f"| `{setting.name}` | `{default}` |" in reference


@pytest.mark.parametrize("record", [tfckpt_hooks.CheckpointEvent, tfckpt_hooks.CheckpointStatus])
def test_every_field_of_a_record_is_described(record):
    page = (ROOT / "docs/monitoring.md").read_text()
    assert [
        field.name for field in dataclasses.fields(record) if f"`{field.name}`" not in page
    ] == []


def test_every_method_of_a_run_is_in_the_reference():
    page = (ROOT / "docs/api.md").read_text()
    methods = [name for name in vars(tfckpt_hooks.Run) if not name.startswith("_")]
    assert [name for name in methods if f"`{name}(" not in page] == ["dir", "close"]


@pytest.mark.tensorflow
@pytest.mark.skipif(
    sys.version_info < (3, 9), reason="TensorFlow 2.2 needs a wrapper for the emulator"
)
def test_the_tutorial_gives_the_output_that_it_shows(tmp_path):
    blocks = re.findall(r"```console\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.S)
    lines = "".join(blocks).splitlines()
    script = "\n".join(line[2:] for line in lines if line.startswith("$ "))
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    environment = {**os.environ, "PATH": path, "TMPDIR": str(tmp_path)}
    with open(tmp_path / "output", "w+") as output:
        command = ["timeout", "200", "bash", "-c", script]
        subprocess.run(command, cwd=ROOT, env=environment, stdout=output, check=True)

    def steady(line):
        line = line.replace(", recent", "")  # The kill may come before the heartbeat that tells.
        return re.sub(r"/tmp/\S+|[\d.]+ (s|K?i?B)\b", "_", line).split()

    shown = [steady(line) for line in lines if not line.startswith("$ ")]
    assert list(map(steady, (tmp_path / "output").read_text().splitlines())) == shown


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
    for target, anchor in re.findall(r"\]\(([\w./]*)#([^)]+)", page.read_text()):
        headings = re.findall("^#+ (.*)", (page.parent / (target or page.name)).read_text(), re.M)
        assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
