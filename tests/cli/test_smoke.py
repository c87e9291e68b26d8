"""Every command, on a run that stock TensorFlow wrote, with stock TensorFlow as the judge."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.runs import Folder

pytestmark = pytest.mark.oldest_stack

WITHOUT_TENSORFLOW = """
import sys
from tfckpt_hooks.cli.main import run
for command in ("ls", "verify", "repair", "gc", "doctor"):
    assert run([command, sys.argv[1]]) == 0, command
assert run(["push", sys.argv[2], sys.argv[1]]) == 0
assert not {"tensorflow", "mesh_tensorflow", "numpy"} & set(sys.modules)
"""


@pytest.fixture(scope="module")
def tf():
    import tensorflow.compat.v1 as tf

    return tf


def build_model(tf):
    step = tf.train.get_or_create_global_step()
    with tf.device("/cpu:1"):
        partitioner = tf.fixed_size_partitioner(3)
        tf.get_variable("kernel", [30, 4], partitioner=partitioner)
    tf.get_variable("label", initializer="a string tensor")
    return step, tf.train.Saver(sharded=True)


def session(tf):
    return tf.Session(config=tf.ConfigProto(device_count={"CPU": 2}))


def restored_step(tf, folder):
    with tf.Graph().as_default(), session(tf) as running:
        step, saver = build_model(tf)
        for path in tf.train.get_checkpoint_state(str(folder)).all_model_checkpoint_paths:
            saver.restore(running, path)
        latest = tf.train.latest_checkpoint(str(folder))
        assert latest.startswith(f"{folder}/")
        saver.restore(running, latest)
        return running.run(step)


@pytest.fixture
def stock_run(tf, source):
    source.path.mkdir()
    with tf.Graph().as_default(), session(tf) as running:
        step, saver = build_model(tf)
        running.run(tf.global_variables_initializer())
        for number in (10, 20, 30):
            running.run(step.assign(number))
            saver.save(running, f"{source}/model.ckpt", global_step=number)
    return source


@pytest.mark.tensorflow
def test_a_stock_run_is_pushed_damaged_and_rolled_back(tfckpt, tf, stock_run, bucket, tmp_path):
    def judged(name):
        bucket.emulator.download(bucket.url, tmp_path / name)
        return restored_step(tf, tmp_path / name)

    for call in (["ls"], ["verify"], ["verify", "--deep"], ["repair"], ["gc"]):
        assert tfckpt(*call, stock_run).status == 0
    assert tfckpt("push", stock_run, bucket).status == 0
    assert judged("pushed") == 30
    assert tfckpt("pin", bucket, 10).status == 0

    bucket.flip("model.ckpt-30.data-00001-of-00002")
    assert "model.ckpt-30.data-00001-of-00002" in tfckpt("verify", bucket).out
    assert "tensor kernel" in tfckpt("verify", bucket, "--deep").out
    assert tfckpt("repair", bucket, "--yes").status == 0
    assert judged("repaired") == 20
    assert tfckpt("repair", bucket, "--step", 10, "--yes").status == 0
    assert judged("rolled-back") == 10
    assert tfckpt("unpin", bucket, 10).status == 0


@pytest.mark.tensorflow
def test_a_moved_stock_run_is_repaired(tfckpt, tf, stock_run, tmp_path):
    moved = Folder(shutil.move(str(stock_run), str(tmp_path / "moved")))
    assert tfckpt("verify", moved).status == 1
    assert tfckpt("repair", moved, "--yes").status == 0
    assert restored_step(tf, moved) == 30


def test_tensorflow_is_never_imported(bucket, source):
    places = [str(bucket.add_run(1)), str(source.add_run(2))]
    subprocess.run([sys.executable, "-c", WITHOUT_TENSORFLOW, *places], check=True)


def test_version_help_and_gin_path(tfckpt):
    assert tfckpt("--version").out.startswith("tfckpt 0.")
    assert "gin-path" in tfckpt("--help").out
    assert "--older-than" in tfckpt("gc", "-h").out
    assert tfckpt("verify", "x", "--step", "-1", "--json").json["error"]["kind"] == "usage"
    for arguments, name in [([], "staged_gcs.gin"), (["large_pod"], "large_pod.gin")]:
        path = Path(tfckpt("gin-path", *arguments).out.rstrip("\n"))
        assert (path.name, path.is_absolute(), path.is_file()) == (name, True, True)


def test_the_emulator_prints_an_environment_to_source(tfckpt, source, tmp_path):
    script = Path(sys.executable).with_name("tfckpt")
    plan = tmp_path / "plan.json"
    plan.write_text('{"faults": [{"action": "error", "times": 1}]}')
    with subprocess.Popen(
        [script, "emulator", tmp_path / "with space", "--faults", plan],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # CI may ignore it.
    ) as server:
        try:
            exports = ""
            while (line := server.stdout.readline()).startswith("export "):
                exports += line
            shell = f'{exports} test -f "$CURL_CA_BUNDLE" && "$0" push "$1" gs://bucket/run'
            call = ["sh", "-c", shell, script, str(source.add_run(1))]
            assert (
                "Retrying" in subprocess.run(call, check=True, capture_output=True).stderr.decode()
            )
            port = line.split(":")[-1].partition(".")[0]
            assert "cannot start" in tfckpt("emulator", tmp_path / "other", "--port", port).err
        finally:
            os.kill(server.pid, signal.SIGINT)
        assert (server.stdout.read(), server.wait()) == ("", 0)
