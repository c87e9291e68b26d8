"""TensorFlow's own gs:// client as the judge."""

import os
import subprocess
import sys

import pytest

from tfckpt_hooks.testing import Fault, FaultPlan

PROGRAM = """
import os
import tensorflow.compat.v1 as tf

tf.disable_eager_execution()
gfile = tf.io.gfile
print(os.getpid())

assert gfile.GFile("gs://bucket/given", "rb").read() == b"by the test"
gfile.makedirs("gs://bucket/run/empty")
for name, data in [("é +%#", b"x" * 3_000_000), ("nothing", b""), ("flaky", b"again")]:
    with gfile.GFile("gs://bucket/run/" + name, "wb") as file:
        file.write(data)
    assert gfile.GFile("gs://bucket/run/" + name, "rb").read() == data
assert len(gfile.glob("gs://bucket/many/*")) == len(gfile.listdir("gs://bucket/many")) == 25
gfile.rmtree("gs://bucket/many")
assert not gfile.exists("gs://absent/name")

# Through gRPC, which must not go to the proxy.
server = tf.train.Server.create_local_server()
weights = tf.Variable([1.0, 2.0])
saver = tf.train.Saver(sharded=True)
with tf.Session(server.target) as session:
    session.run(weights.initializer)
    saver.save(session, "gs://bucket/run/model.ckpt", global_step=7)
    session.run(weights.assign([0.0, 0.0]))
    saver.restore(session, tf.train.latest_checkpoint("gs://bucket/run"))
    assert list(session.run(weights)) == [1.0, 2.0]
"""


@pytest.mark.tensorflow
def test_tensorflow_saves_and_restores_through_faults(emulator):
    emulator.write("gs://bucket/given", b"by the test")
    for number in range(25):
        emulator.write(f"gs://bucket/many/{number}", b"")
    emulator.set_faults(
        FaultPlan(
            Fault("error", name="flaky", after=1, times=1, operations=["write"]),
            Fault("lose_reply", name="é", after=1, times=1, operations=["write"]),
            Fault("error", client="http"),
        )
    )
    environment = {**os.environ, **emulator.environment()}
    environment["GCS_RETRY_CONFIG_MAX_RETRIES"] = "15"  # Enough to outlast the limit on one name.
    command = emulator.command([sys.executable, "-c", PROGRAM])
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as process:
        try:
            output, _ = process.communicate(timeout=120)
        finally:
            process.kill()

    assert process.returncode == 0
    assert int(output) == process.pid
    assert emulator.read("gs://bucket/run/é +%#") == b"x" * 3_000_000
    assert "run/model.ckpt-7.index" in emulator.names("gs://bucket/run/")
    assert emulator.names("gs://bucket/many") == []
    requests = emulator.requests()
    assert {request.client for request in requests} == {"tensorflow"}
    assert [request.fault for request in requests if request.fault] == ["lose_reply", "error"]
