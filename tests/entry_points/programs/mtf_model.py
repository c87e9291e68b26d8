"""usage: mtf_model.py MODEL_DIR PRETRAINED_DIR|- GIN_FILE...

Trains or fine-tunes the tiny T5 for 20 steps through T5's Python API, as a notebook would.
"""

import sys
from pathlib import Path

import gin
import mesh_tensorflow.transformer
import t5.models
import tensorflow.compat.v1 as tf
import tiny_task  # noqa: F401

model_dir, pretrained_dir, *gin_files = sys.argv[1:]
tf.disable_v2_behavior()
gin.add_config_file_search_path(str(Path(t5.models.__file__).with_name("gin")))
if pretrained_dir == "-":
    defaults = Path(mesh_tensorflow.transformer.__file__).with_name("gin") / "defaults.gin"
    gin_files.insert(0, str(defaults))
gin.parse_config_files_and_bindings(gin_files, [])

model = t5.models.MtfModel(
    model_dir,
    tpu=None,
    batch_size=8,
    sequence_length=8,
    save_checkpoints_steps=10,
    optimizer=mesh_tensorflow.optimize.SgdOptimizer,
    learning_rate_schedule=0.1,
)
if pretrained_dir == "-":
    model.train("tiny_reverse", steps=20)
else:
    model.finetune("tiny_reverse", finetune_steps=20, pretrained_model_dir=pretrained_dir)
