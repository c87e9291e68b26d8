"""The pytest plugin. Pytest loads it in every run, so it must stay quick to import."""

from __future__ import annotations

from typing import Iterator

import pytest

from tfckpt_hooks.testing import Emulator

__all__ = ["gcs_emulator"]


@pytest.fixture
def gcs_emulator(
    tmp_path_factory: pytest.TempPathFactory, monkeypatch: pytest.MonkeyPatch
) -> Iterator[Emulator]:
    """Runs a Cloud Storage emulator, with gs://bucket empty and the environment set for it."""
    with Emulator(tmp_path_factory.mktemp("gcs")) as emulator:
        for variable, value in emulator.environment().items():
            monkeypatch.setenv(variable, value)
        yield emulator
