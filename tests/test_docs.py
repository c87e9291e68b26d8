"""The manual keeps up with the product."""

import dataclasses
import inspect
import re
from pathlib import Path

import pytest

import tfckpt_hooks

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("name", ["StagedCheckpointListener", "RetryPolicy", "RateLimit"])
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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
