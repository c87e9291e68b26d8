"""Command lines for the tiny T5, and what their output shows."""

import importlib.util
import re
from importlib import metadata

import pytest

from tests.entry_points.launcher import ROOT, TINY_T5
from tests.training.pod import data

HAS_T5 = importlib.util.find_spec("t5") is not None
OLD_T5 = HAS_T5 and metadata.version("t5").startswith("0.6.")
needs_t5 = pytest.mark.skipif(not HAS_T5, reason="T5 is not installed")

MAIN = ("-m", "t5.models.mesh_transformer_main")
TINY = f"--gin_file={TINY_T5 / 'tiny.gin'}"
OURS = f"--gin_file={ROOT / 'gin' / 'staged_gcs.gin'}"
FALLING_RATE = [
    "--gin_param=utils.run.learning_rate_schedule=@learning_rate_schedule_noam",
    "--gin_param=learning_rate_schedule_noam.warmup_steps=100",
    "--gin_param=get_variable_dtype.activation_dtype='float32'",  # As the rate is, or SGD fails.
]


def t5(model_dir, *flags, program=MAIN):
    return [*program, f"--model_dir={model_dir}", "--module_import=tiny_task", *flags]


def bind(name, value):
    return f"--gin_param={name}={value!r}"


def until(step):
    return bind("utils.run.train_steps", step)


def data_in_bucket(streamed=True):
    """Streamed data starves in an outage. Other data is read whole as each session starts."""
    return [bind("tiny_data.folder", data.PHRASES), bind("tiny_data.streamed", streamed)]


def on_tpu(addresses=()):
    """Puts T5 on the pretend TPU of those workers, or with none on that of a TPU VM."""
    return [
        "--module_import=tests.training.pod.pretend_tpu",
        "--tpu=" + (",".join(f"grpc://{address}" for address in addresses) or "local"),
        bind("utils.run.mesh_shape", f"batch:{2 * (len(addresses) or 1)}"),
        bind("utils.run.mesh_devices", None),
    ]


def steps_trained(output):
    return output.count("step, tf_loss")


def steps_committed(output):
    return [int(step) for step in re.findall(r"step (\d+) committed", output)]


def our_traces(operative_config):
    ours = rb"(?i).*(?:tfckpt|staged|RetryPolicy|RateLimit|Retention).*"
    return re.findall(ours, operative_config)
