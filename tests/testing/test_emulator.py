"""The emulator's life, its back doors, and the ways to start it."""

import json
import os
import signal
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import requests

import tfckpt_hooks
from tests.testing.client import Client, wait_until
from tfckpt_hooks.cli.main import run
from tfckpt_hooks.testing import Emulator, Fault, FaultPlan
from tfckpt_hooks.testing._server.certificate import tls_context

ENVIRONMENT = {**os.environ, "PYTHONPATH": str(Path(tfckpt_hooks.__file__).parents[1])}


def python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.PIPE, text=True)


def test_back_doors_meet_no_faults_and_leave_no_record(emulator, tmp_path):
    emulator.set_faults(FaultPlan(Fault("error")))
    for name in ("run/b/é +%", "run/a", "run/b/", "run-old/a"):
        emulator.write(f"gs://bucket/{name}", name.encode())
    assert emulator.names("gs://bucket/run/") == ["run/a", "run/b/", "run/b/é +%"]
    emulator.delete("gs://bucket/run/a")
    emulator.download("gs://bucket/run", tmp_path)
    assert [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()] == [
        "run/b/é +%".encode()
    ]
    with pytest.raises(FileNotFoundError, match="bucket/run/a"):
        emulator.read("gs://bucket/run/a")
    with pytest.raises(ValueError, match="gs://bucket/name"):
        emulator.read("bucket/a")
    assert emulator.requests() == []


def test_download_stays_in_its_folder(emulator, tmp_path):
    emulator.write("gs://bucket/run/../outside", b"")
    with pytest.raises(ValueError, match="outside"):
        emulator.download("gs://bucket/run", tmp_path / "copy")


def test_requests_can_be_cleared(emulator, client):
    client.stat("a")
    assert [(r.client, r.bucket, r.status) for r in emulator.requests(clear=True)] == [
        ("http", "bucket", 404)
    ]
    assert emulator.requests() == []


def test_buckets_objects_and_the_certificate_survive_a_restart(tmp_path):
    (tmp_path / "from-folder").mkdir()
    emulator = Emulator(tmp_path, name_interval=0)
    with emulator, Client(emulator) as client:
        with pytest.raises(FileNotFoundError, match="bucket does not exist"):
            emulator.write("gs://made/a", b"")
        with pytest.raises(ValueError, match="bucket name"):
            emulator.create_bucket("No Good")
        emulator.create_bucket("made")
        for bucket in ("made", "from-folder", "bucket"):
            emulator.write(f"gs://{bucket}/a", bucket.encode())
        client.rewrite("a", "copy")
        before = client.compose("whole", ["a", "a"], {"deleteSourceObjects": True}).json()
        certificate = Path(emulator.environment()["CURL_CA_BUNDLE"])
        pem = certificate.read_bytes()
    with (tmp_path / "bucket" / "objects.jsonl").open("a") as journal:
        journal.write('{"name": "torn by a ki')

    with emulator, Client(emulator) as client:
        assert emulator.names("gs://bucket") == ["copy", "whole"]
        assert client.stat("whole").json() == before
        emulator.delete("gs://bucket/copy")
        assert emulator.read("gs://bucket/whole") == b"bucketbucket"
        assert emulator.read("gs://made/a") == b"made"
        assert certificate.read_bytes() == pem


def test_failures_to_start_say_why(emulator, tmp_path):
    with pytest.raises(RuntimeError, match="already in use"):
        Emulator(tmp_path, port=int(emulator.url.rpartition(":")[2])).start()
    with Emulator(tmp_path), pytest.raises(RuntimeError, match="Another emulator"):
        Emulator(tmp_path).start()
    with pytest.raises(RuntimeError, match="not running"):
        Emulator(tmp_path).environment()
    with pytest.raises(ValueError, match="page_size"):
        Emulator(tmp_path, page_size=0)


def test_a_missing_dependency_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "cryptography", None)
    with pytest.raises(ImportError, match=r"tfckpt-hooks\[testing\]"):
        tls_context(tmp_path / "certificate.pem")


def test_the_command_names_the_extra_once(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "cryptography", None)
    assert run(["emulator", str(tmp_path)]) == 1
    assert capsys.readouterr().err.count("tfckpt-hooks[testing]") == 1


@pytest.mark.parametrize("distribution", ["tensorflow-cpu", "tensorflow-aarch64", "tf-nightly"])
@pytest.mark.parametrize(("version", "is_wrapped"), [("2.11.1", True), ("2.12.0", False)])
def test_any_old_tensorflow_is_wrapped(tmp_path, monkeypatch, distribution, version, is_wrapped):
    def installed(name):
        if name != distribution:
            raise metadata.PackageNotFoundError(name)
        return version

    monkeypatch.setattr(metadata, "version", installed)
    assert (Emulator(tmp_path).command(["train"]) != ["train"]) == is_wrapped


def test_the_server_dies_with_its_parent(tmp_path):
    def refuses():
        with requests.Session() as session:
            session.trust_env = False
            try:
                session.get(url)
            except requests.ConnectionError:
                return True
        return False

    program = """
import sys, time
from tfckpt_hooks.testing import Emulator
assert not {"pytest", "tensorflow", "cryptography"} & set(sys.modules)
print(Emulator(sys.argv[1]).start().url, flush=True)
time.sleep(60)
"""
    with python("-c", program, tmp_path) as parent:
        url = parent.stdout.readline().strip()
        assert not refuses()
        parent.kill()
    wait_until(refuses)


def test_serving_in_the_foreground_keeps_objects_after_an_interrupt(tmp_path):
    program = """
import signal
from tfckpt_hooks.cli.main import main
signal.signal(signal.SIGINT, signal.default_int_handler)
main()
"""
    plan = tmp_path / "plan.json"
    plan.write_text(json.dumps({"faults": [{"action": "error", "times": 1}]}))
    arguments = ["emulator", tmp_path, "--faults", plan]
    with python("-c", program, *arguments) as server, requests.Session() as session:
        try:
            session.trust_env = False
            variable, url = server.stdout.readline().strip().split("=")
            assert variable == "export STORAGE_EMULATOR_HOST"
            url += "/upload/storage/v1/b/bucket/o?uploadType=media&name=a"
            assert [session.post(url, b"data").status_code for _ in range(2)] == [503, 200]
        finally:
            server.send_signal(signal.SIGINT)
    with Emulator(tmp_path) as emulator:
        assert emulator.read("gs://bucket/a") == b"data"


def test_the_fixture(tmp_path):
    test = tmp_path / "test_user.py"
    test.write_text(
        "import os\n"
        "def test_it(gcs_emulator):\n"
        "    assert os.environ['STORAGE_EMULATOR_HOST'] == gcs_emulator.url\n"
        "    assert gcs_emulator.names('gs://bucket') == []\n"
    )
    command = [sys.executable, "-m", "pytest", "-p", "tfckpt_hooks.testing.plugin", str(test)]
    environment = {**ENVIRONMENT, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    subprocess.run(command, env=environment, cwd=tmp_path, check=True)
