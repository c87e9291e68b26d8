import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.tensorflow


@pytest.mark.full
def test_a_tiny_comparison_is_reported_whole_and_restores_exactly(tmp_path):
    for module in ("matplotlib", "psutil"):
        pytest.importorskip(module)
    arguments = ["compare", "--quick", "--only=ours", "--conditions=healthy", f"--out={tmp_path}"]
    output = subprocess.check_output(
        [sys.executable, "-m", "benchmarks", *arguments], cwd=Path(__file__).parents[1], text=True
    )

    results = json.loads((tmp_path / "compare.json").read_text())
    (row,) = results["rows"]
    assert (row["contender"], row["condition"], row["restores"]) == ("ours", "healthy", "exact")
    for figure in ("pause", "lost", "committed", "extra_mib", "sent_over_stored"):
        assert isinstance(row[figure], float), figure
    assert row["saves"][0]["sent_bytes"] >= row["stored_bytes"] > row["mib"] * 2**20
    assert set(row["saves"][0]["spans"]) == {"training", "paused", "staging", "uploading"}
    assert results["hardware"]["cores"] >= 1
    assert results["targets"][0]["verdict"] == "not measured"  # It needs stock.
    assert "| ours |" in output
    assert (tmp_path / "timeline.png").read_bytes().startswith(b"\x89PNG")
