"""Reads what was saved with stock TensorFlow, through its own gs:// client."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from benchmarks.children import model
from benchmarks.harness import MODEL_DIR, Row
from benchmarks.job import Job


def check(emulator: Any, work: Path, job: Job, steps: list[int]) -> Row:
    state = tf.train.get_checkpoint_state(MODEL_DIR)
    listed = list(state.all_model_checkpoint_paths) if state else []
    prefixes = [f"{MODEL_DIR}/model.ckpt-{step}" for step in steps]
    verdicts = [
        _verdict(job, prefix, step) if prefix in listed else "lost"
        for prefix, step in zip(prefixes, steps)
    ]
    # In an outage we also save later steps, from spare snapshots.
    if state and int(state.model_checkpoint_path.rpartition("-")[2]) < steps[-1]:
        verdicts[-1] = "lost"
    files = tf.io.gfile.glob(f"{prefixes[-1]}.*")
    return {
        "restores": next((verdict for verdict in verdicts if verdict != "exact"), "exact"),
        "exact_steps": verdicts.count("exact"),
        "stored_bytes": sum(tf.io.gfile.stat(file).length for file in files),
    }


def import_meta_graph(emulator: Any, work: Path) -> Row:
    import tensorflow_text  # noqa: F401  Registers the ops of T5's input pipeline.

    tf.disable_v2_behavior()
    prefix = tf.train.latest_checkpoint(MODEL_DIR)
    try:
        imported = tf.train.import_meta_graph(f"{prefix}.meta") is not None
    except (OSError, ValueError, KeyError, tf.errors.OpError) as error:
        print(error)
        imported = False
    return {"meta_imports": imported, "variables": len(tf.train.list_variables(prefix))}


def _verdict(job: Job, prefix: str, step: int) -> str:
    column, row = model.pattern(job)
    try:
        reader = tf.train.NewCheckpointReader(prefix)
        found = {int(reader.get_tensor("global_step"))}
        for number in range(job.variables):
            values = reader.get_tensor(model.name_of(number))
            if values.shape != job.shape:
                return "wrong shape"
            values = values.astype(np.float32, copy=False)
            values -= column
            values -= row + number
            found |= {float(values.min()), float(values.max())}
    except tf.errors.OpError as error:
        print(error)
        return "unreadable"
    if found == {step}:
        return "exact"
    return f"not of step {step}: holds {min(found):g} to {max(found):g}"
