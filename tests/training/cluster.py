"""Real worker processes, set up as a TPU pod's are. Run as a program, this is one of them."""

import json
import os
import signal
import socket
import subprocess
import sys

import tensorflow.compat.v1 as tf

_HIDE = 'mount -t tmpfs -o ro none "$1" && shift && exec "$@"'


class Cluster:
    """`tasks` workers in `processes` processes, none of which can see the folder `hidden`."""

    def __init__(self, emulator, hidden, tasks, processes=None):
        self._environment = {**os.environ, **emulator.environment()}
        self._emulator, self._hidden = emulator, hidden
        self._ports = _free_ports(tasks)
        self._stride = processes or tasks
        self._processes = {}
        self.devices = [f"/job:worker/task:{task}" for task in range(tasks)]

    def __enter__(self):
        self.start(*range(self._stride))
        return self

    def __exit__(self, *error):
        for number in self._processes:
            self.kill(number)

    def start(self, *numbers):
        for number in numbers:
            ports = json.dumps(self._ports[number :: self._stride])
            command = self._emulator.command([sys.executable, __file__, ports])
            self._processes[number] = subprocess.Popen(
                ["unshare", "-rm", "sh", "-c", _HIDE, "sh", str(self._hidden), *command],
                env=self._environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
        for number in numbers:
            assert self._processes[number].stdout.readline() == b"ready\n"

    def kill(self, number):
        with self._processes[number] as process:
            process.kill()

    def freeze(self, number):
        self._processes[number].send_signal(signal.SIGSTOP)

    def thaw(self, number):
        self._processes[number].send_signal(signal.SIGCONT)

    def resolver(self):
        addresses = [f"localhost:{port}" for port in self._ports]
        return tf.distribute.cluster_resolver.SimpleClusterResolver(
            tf.train.ClusterSpec({"worker": addresses}), master=addresses[0], rpc_layer="grpc"
        )

    def estimator(self, model_dir, model_fn, every=2):
        """With T5's session config for TPUs. The resolver adds `cluster_def` to it."""
        session_config = tf.ConfigProto()
        session_config.graph_options.rewrite_options.disable_meta_optimizer = True
        config = tf.estimator.tpu.RunConfig(
            cluster=self.resolver(),
            model_dir=model_dir,
            session_config=session_config,
            save_checkpoints_steps=every,
            keep_checkpoint_max=None,
        )
        assert config.session_config.HasField("cluster_def")
        return tf.estimator.tpu.TPUEstimator(
            model_fn, config=config, use_tpu=False, train_batch_size=1
        )


def _free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [one.getsockname()[1] for one in sockets]
    for one in sockets:
        one.close()
    return ports


def _serve(ports):
    # A write to the bucket holds a thread, and a real host has dozens.
    config = tf.ConfigProto(inter_op_parallelism_threads=4 + 2 * len(ports))
    servers = [tf.train.Server({"alone": [f"localhost:{p}"]}, config=config) for p in ports]
    print("ready", flush=True)
    sys.stdin.read()  # Until the parent is gone.
    os._exit(0 if servers else 1)


if __name__ == "__main__":
    os.environ["TF_NUM_INTEROP_THREADS"] = str(4 + 2 * len(json.loads(sys.argv[1])))
    _serve(json.loads(sys.argv[1]))
