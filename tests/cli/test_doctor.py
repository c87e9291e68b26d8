import pytest

from tests.cli.runs import OWNER
from tfckpt_hooks.operations import doctor
from tfckpt_hooks.storage.disk import Disk
from tfckpt_hooks.testing import Fault, FaultPlan


def with_status(result, status):
    return {c["name"]: c["detail"] for c in result.json["checks"] if c["status"] == status}


def test_leaves_a_running_job_and_its_run_as_they_were(tfckpt, place, staging_dir):
    place.add_run(1).write(".tfckpt/owner", OWNER)
    place.write(".tfckpt/lock", b"")
    before = place.contents()
    result = tfckpt("doctor", place, "--json")
    assert result.status == 0
    assert {"tensorflow", "write", "compose", "speed", "staging"} <= set(with_status(result, "ok"))
    assert (place.contents(), staging_dir.exists()) == (before, False)


def test_leaves_no_folder_where_there_was_none(tfckpt, folder):
    assert tfckpt("doctor", folder.path / "deep").status == 0
    assert not folder.path.exists()


@pytest.mark.parametrize("operation", ["list", "delete", "write", "compose"])
def test_names_the_missing_permission(tfckpt, bucket, operation):
    bucket.emulator.set_faults(FaultPlan(Fault("error", status=403, operations=[operation])))
    result = tfckpt("doctor", bucket, "--json")
    assert (result.status, list(with_status(result, "failed"))) == (1, [operation])
    assert "storage.objects." in with_status(result, "failed")[operation]
    assert bucket.names() == []


def test_missing_credentials(tfckpt, monkeypatch):
    monkeypatch.delenv("STORAGE_EMULATOR_HOST", raising=False)
    result = tfckpt("doctor", "gs://bucket/run", "--json")
    assert "gcloud auth" in with_status(result, "failed")["credentials"]


def test_unsupported_versions_and_a_full_disk(tfckpt, folder, monkeypatch):
    versions = {"tensorflow-cpu": "2.16.1", "gin-config": "0.1.4"}
    monkeypatch.setattr(doctor, "installed_version", versions.get)
    monkeypatch.setattr(Disk, "space", lambda disk, path: (10, 100))
    result = tfckpt("doctor", folder.add_run(1), "--json")
    assert set(with_status(result, "failed")) == {"tensorflow", "staging"}
    assert set(with_status(result, "warning")) == {"gin-config"}
