import pytest

from tests.cli.runs import Bucket, shard_name
from tfckpt_hooks.testing import Emulator, Fault, FaultPlan


@pytest.fixture
def cold(tmp_path, monkeypatch):
    with Emulator(tmp_path / "gcs", name_interval=0, autoclass=True) as emulator:
        for variable, value in emulator.environment().items():
            monkeypatch.setenv(variable, value)
        bucket = Bucket(emulator, "run").add_run(1, 2, size=2**17)
        emulator.advance(31 * 86400)
        yield bucket


@pytest.mark.parametrize("held", [False, True])
def test_a_rollback_to_a_cold_or_held_step_works_and_keeps_its_metadata(tfckpt, cold, held):
    url = f"{cold}/{shard_name(1)}"
    cold.emulator.update(url, metadata={"team": "nlp"}, temporaryHold=held)
    assert tfckpt("repair", cold, "--step", 1, "--yes").status == 0
    assert (cold.steps(), cold.emulator.describe(url)["metadata"]) == ([1], {"team": "nlp"})


def test_a_rollback_past_a_held_step_is_refused_before_the_takeover(tfckpt, bucket):
    bucket.add_run(1, 2).emulator.update(f"{bucket}/{shard_name(2)}", eventBasedHold=True)
    before = bucket.contents()
    result = tfckpt("repair", bucket, "--step", 1, "--yes")
    assert (result.status, "Release the hold" in result.err, bucket.contents()) == (1, True, before)


def test_412_for_the_delete_of_an_absent_name_passes_the_doctor(tfckpt, bucket):
    bucket.emulator.set_faults(
        FaultPlan(Fault("error", status=412, operations=["delete"], name="absent"))
    )
    checks = tfckpt("doctor", bucket, "--json").json["checks"]
    assert {c["status"] for c in checks if c["name"] in ("delete", "write")} == {"ok"}


@pytest.mark.parametrize(
    ("features", "append"),
    [
        ({"versioning": True}, "ok"),
        ({"consumed_destination": "deleted"}, "warning"),
        ({"consumed_destination": "deleted_first", "hierarchical": True}, "warning"),
    ],
)
def test_the_doctor_tries_an_append(tfckpt, tmp_path, monkeypatch, features, append):
    with Emulator(tmp_path / "gcs", **features) as emulator:
        for variable, value in emulator.environment().items():
            monkeypatch.setenv(variable, value)
        result = tfckpt("doctor", "gs://bucket/run", "--json")
        statuses = {check["name"]: check["status"] for check in result.json["checks"]}
        assert (result.status, statuses["append"]) == (0, append)
        assert emulator.names("gs://bucket/") == []
        assert emulator.billable_bytes("gs://bucket/") < 100
