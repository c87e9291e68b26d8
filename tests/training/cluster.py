"""Real worker processes, set up as a TPU pod's are. Run as a program, this is one of them."""

import contextlib
import importlib
import json
import os
import signal
import socket
import subprocess
import sys

import tensorflow.compat.v1 as tf

_HIDE = 'mount -t tmpfs -o ro none "$1" && shift && exec "$@"'


class Cluster:
    """`tasks` workers in `processes` processes, none of which can see the folder `hidden`.

    Each process has `threads` to run ops on, and imports `modules` for their ops. With
    `long_retries` it retries as TensorFlow does by default. A `log` file gets its output, with a
    line for each pass over a graph.
    """

    def __init__(
        self,
        emulator,
        hidden,
        tasks,
        processes=None,
        threads=None,
        modules=(),
        long_retries=False,
        log=None,
    ):
        self._environment = {**os.environ, **emulator.environment()}
        # A step, its infeed and its outfeed each take one, and so does a stock write.
        threads = threads or 4 + 2 * tasks // (processes or tasks)
        self._environment["TF_NUM_INTEROP_THREADS"] = str(threads)
        if long_retries:
            for name in [name for name in self._environment if name.startswith("GCS_RETRY")]:
                del self._environment[name]
        if log:
            self._environment["TF_CPP_MIN_LOG_LEVEL"] = "0"
            self._environment["TF_CPP_VMODULE"] = "graph_execution_state=1"
        self._emulator, self._hidden, self._modules, self._log = emulator, hidden, modules, log
        self._ports = _free_ports(tasks)
        self._stride = processes or tasks
        self._processes = {}
        self.devices = [f"/job:worker/task:{task}" for task in range(tasks)]
        self.addresses = [f"localhost:{port}" for port in self._ports]

    def __enter__(self):
        self.start(*range(self._stride))
        return self

    def __exit__(self, *error):
        for number in self._processes:
            self.kill(number)

    def start(self, *numbers):
        for number in numbers:
            ports = json.dumps(self._ports[number :: self._stride])
            command = self._emulator.command([sys.executable, __file__, ports, *self._modules])
            with open(self._log, "a") if self._log else contextlib.nullcontext() as log:
                self._processes[number] = subprocess.Popen(
                    ["unshare", "-rm", "sh", "-c", _HIDE, "sh", str(self._hidden), *command],
                    env=self._environment,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                )
        for number in numbers:
            assert self._processes[number].stdout.readline() == b"ready\n"

    def kill(self, number):
        with self._processes[number] as process:
            process.kill()

    def freeze(self, number):
        self._processes[number].send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.pid(number), os.WSTOPPED | os.WNOWAIT)

    def thaw(self, number):
        self._processes[number].send_signal(signal.SIGCONT)

    def pid(self, number):
        return self._processes[number].pid

    def graph_passes(self):
        with open(self._log, errors="replace") as log:
            return sum(line.endswith("] BuildGraph\n") for line in log)

    def resolver(self):
        return resolver_for(self.addresses)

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


def resolver_for(addresses):
    """With no addresses, it answers as the resolver of `--tpu=local` does."""
    if not addresses:
        return tf.distribute.cluster_resolver.SimpleClusterResolver(tf.train.ClusterSpec({}))
    return tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec({"worker": addresses}), master=addresses[0], rpc_layer="grpc"
    )


def _free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [one.getsockname()[1] for one in sockets]
    for one in sockets:
        one.close()
    return ports


def _serve(ports, modules):
    for module in modules:
        importlib.import_module(module)
    servers = [tf.train.Server({"alone": [f"localhost:{port}"]}) for port in ports]
    print("ready", flush=True)
    sys.stdin.read()  # Until the parent is gone.
    os._exit(0 if servers else 1)


if __name__ == "__main__":
    _serve(json.loads(sys.argv[1]), sys.argv[2:])
