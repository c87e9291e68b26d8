"""usage: read_run.py MODEL_DIR REPORT

Writes as JSON what stock TensorFlow finds in a run, having read every tensor of every checkpoint.
"""

import hashlib
import json
import os
import sys
from pathlib import Path

import tensorflow.compat.v1 as tf


def read_checkpoint(path):
    reader = tf.train.load_checkpoint(path)
    weights = hashlib.sha256()
    for name in sorted(reader.get_variable_to_shape_map()):
        if name != "global_step":
            weights.update(reader.get_tensor(name).tobytes())
    step = int(reader.get_tensor("global_step"))
    assert path.endswith(f"-{step}"), f"{path} holds step {step}"
    return step, weights.hexdigest()


def read_run(model_dir):
    files = sorted(tf.io.gfile.listdir(model_dir))
    paths = {name: os.path.join(model_dir, name) for name in files}
    latest = tf.train.latest_checkpoint(model_dir)
    events = [
        event
        for name in files
        if name.startswith("events.out.tfevents.")
        for event in tf.train.summary_iterator(paths[name])
    ]
    prefixes = [path[: -len(".index")] for path in paths.values() if path.endswith(".index")]
    return {
        "files": files,
        "latest_path": latest,
        "latest_step": latest and read_checkpoint(latest)[0],
        "weights": sorted(read_checkpoint(path) for path in prefixes if "model.ckpt" in path),
        "loss_steps": [e.step for e in events if any(v.tag == "loss" for v in e.summary.value)],
        "has_graph_event": any(event.graph_def for event in events),
    }


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(read_run(sys.argv[1])))
