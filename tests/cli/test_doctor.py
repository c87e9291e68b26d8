import functools
import json
import subprocess
import sys
from urllib.parse import parse_qsl, urlencode

import pytest
import requests

from tests.cli.runs import OWNER
from tfckpt_hooks.operations import doctor
from tfckpt_hooks.policy.thresholds import Thresholds
from tfckpt_hooks.storage.connection import connect
from tfckpt_hooks.storage.disk import Disk
from tfckpt_hooks.testing import Fault, FaultPlan

TRIALS = {"delete", "write", "stat", "preconditions", "read", "compose", "append", "rewrite"}


@pytest.fixture(autouse=True)
def no_pause_between_changes_of_a_name(monkeypatch):
    unpaused = functools.partial(connect, thresholds=Thresholds(name_interval=0))
    monkeypatch.setattr("tfckpt_hooks.api.connect", unpaused)


def with_status(result, status):
    return {c["name"]: c["detail"] for c in result.json["checks"] if c["status"] == status}


def test_leaves_a_running_job_and_its_run_as_they_were(tfckpt, place, staging_dir):
    place.add_run(1).write(".tfckpt/owner", OWNER)
    place.write(".tfckpt/lock", b"")
    before = place.contents()
    result = tfckpt("doctor", place, "--json")
    assert result.status == 0
    assert {"tensorflow", *TRIALS, "speed"} <= set(with_status(result, "ok"))
    assert (place.contents(), staging_dir.exists()) == (before, False)


def test_leaves_no_folder_where_there_was_none(tfckpt, folder):
    assert tfckpt("doctor", folder.path / "deep").status == 0
    assert not folder.path.exists()


@pytest.mark.parametrize(
    ("operation", "check"),
    [(name, name) for name in ("list", "delete", "write", "read", "compose")]
    + [("copy", "rewrite")],
)
def test_names_the_missing_permission(tfckpt, bucket, operation, check):
    bucket.emulator.set_faults(FaultPlan(Fault("error", status=403, operations=[operation])))
    result = tfckpt("doctor", bucket, "--json")
    assert (result.status, list(with_status(result, "failed"))) == (1, [check])
    assert "storage.objects." in with_status(result, "failed")[check]
    assert bucket.names() == []


@pytest.mark.parametrize(
    ("kind", "ignored", "check"),
    [
        ("POST /b/bucket/o ", "ifGenerationMatch", "preconditions"),
        ("/compose", "ifGenerationMatch", "preconditions"),
        ("/rewriteTo/", "ifGenerationMatch", "preconditions"),
        ("DELETE", "ifGenerationMatch generation", "preconditions"),
        ("GET", "generation", "read"),
    ],
)
def test_finds_a_server_that_ignores_a_condition(tfckpt, bucket, monkeypatch, kind, ignored, check):
    send = requests.adapters.HTTPAdapter.send

    def forgetful(adapter, request, **options):
        address, _, query = request.url.partition("?")
        if kind in f"{request.method} {address.partition('/storage/v1')[2]} ":
            kept = [pair for pair in parse_qsl(query) if pair[0] not in ignored.split()]
            request.url = f"{address}?{urlencode(kept)}"
        return send(adapter, request, **options)

    monkeypatch.setattr(requests.adapters.HTTPAdapter, "send", forgetful)
    assert list(with_status(tfckpt("doctor", bucket, "--json"), "failed")) == [check]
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


def test_a_stage_without_room_is_only_a_warning_for_a_bucket(tfckpt, bucket, monkeypatch):
    monkeypatch.setattr(Disk, "space", lambda disk, path: (10, 100))
    result = tfckpt("doctor", bucket.add_run(1), "--json")
    assert "pauses training at the next save" in with_status(result, "warning")["staging"]
    assert result.status == 0


def test_warns_of_a_stage_in_memory(folder, tmp_path):
    stage = tmp_path / "with space"
    stage.mkdir()
    mounting = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', stage]
    command = ["-m", "tfckpt_hooks.cli", "doctor", folder.path, "--staging-dir", stage / "new"]
    output = subprocess.check_output([*mounting, sys.executable, *command, "--json"])
    (check,) = (check for check in json.loads(output)["checks"] if check["name"] == "staging")
    assert (check["status"], "It is in memory" in check["detail"]) == ("warning", True)
