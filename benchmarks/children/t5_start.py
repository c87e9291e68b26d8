"""Starts T5's own program with T5-11B's variable list, and watches its graph."""

from __future__ import annotations

import contextlib
import sys
import time
from pathlib import Path
from typing import Any

# First, since SentencePiece's trainer crashes when it is loaded after the imports below.
import examples.tiny_t5.tiny_task  # noqa: F401

# isort: split
import tensorflow.compat.v1 as tf
from mesh_tensorflow.transformer import utils
from t5.models import mesh_transformer_main

from benchmarks.children import probes
from benchmarks.harness import MODEL_DIR, Row

# Adafactor factors only dimensions of 128 and more, so less would change its variables.
_BINDINGS = [
    "d_model = 128",
    "d_ff = 256",
    "num_heads = 2",
    "d_kv = 64",
    "dropout_rate = 0.1",
    "utils.run.optimizer = @optimize.AdafactorOptimizer",
    "utils.run.train_steps = 2",
    "utils.run.save_checkpoints_steps = 1",
]


class _Watcher(tf.train.SessionRunHook):
    def __init__(self) -> None:
        self.row: Row = {}
        self.started = 0.0

    def after_create_session(self, session: Any, coord: Any) -> None:
        self.graph = session.graph
        self.row["ops"] = len(self.graph.get_operations())

    def after_run(self, run_context: Any, run_values: Any) -> None:
        self.row.setdefault("startup", time.monotonic() - self.started)


def run(emulator: Any, work: Path, layers: int, route: str | None) -> Row:
    """Without a `route`, the run is stock."""
    files = ["models/t5.1.0.11B.gin", "examples/tiny_t5/tiny.gin"]
    bindings = [*_BINDINGS, f"num_layers = {layers}"]
    set_up = None
    if route:
        # Now, so that the stopwatch below goes around its wrapper, and so around recovery.
        import tfckpt_hooks.training.mesh  # noqa: F401

        set_up = probes.SetUpTimer()
        files.append("gin/staged_gcs.gin")
        bindings.append(f"StagedCheckpointListener.route = '{route}'")
    watcher = _watch_training()
    serialisations = probes.time_calls(tf.Graph, "_as_graph_def")
    sys.argv[1:] = [
        f"--model_dir={MODEL_DIR}",
        *(f"--gin_file={file}" for file in files),
        *(f"--gin_param={binding}" for binding in bindings),
    ]
    with contextlib.suppress(SystemExit):
        mesh_transformer_main.console_entry_point()
    return {
        **watcher.row,
        **(set_up.read() if set_up else {}),
        "late_ops": len(watcher.graph.get_operations()) - watcher.row["ops"],
        "serialisations": len(serialisations),
    }


def _watch_training() -> _Watcher:
    watcher, get_estimator = _Watcher(), utils.get_estimator

    def get_watched_estimator(*args: Any, **kwargs: Any) -> Any:
        estimator = get_estimator(*args, **kwargs)
        train = estimator.train

        def watched_train(*args: Any, hooks: Any = None, **kwargs: Any) -> Any:
            watcher.started = time.monotonic()
            return train(*args, hooks=[watcher, *(hooks or [])], **kwargs)

        estimator.train = watched_train
        return estimator

    utils.get_estimator = get_watched_estimator
    return watcher
