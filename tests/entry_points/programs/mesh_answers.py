"""usage: mesh_answers.py MODEL_DIR OUT TEXT...

Saves the ids that T5 gives the texts, and mesh's logits for a long input and a target.
"""

import json
import sys

import gin
import mesh_tensorflow as mtf
import numpy as np
import tensorflow.compat.v1 as tf
from judged_task import vocabulary
from mesh_tensorflow.transformer import utils

model_dir, out, *texts = sys.argv[1:]
tf.disable_v2_behavior()
with tf.io.gfile.GFile(f"{model_dir}/operative_config.gin") as file:
    gin.parse_config(file.read())
size = vocabulary.vocab_size
# Longer than the farthest relative position. Mesh would take id 1 for the end of a sequence.
inputs, targets = np.random.RandomState(0).randint(2, size, (2, 1, 140), np.int32)

graph = mtf.Graph()
mesh = mtf.Mesh(graph, "mesh")
shape = [mtf.Dimension("batch", 1), mtf.Dimension("length", inputs.shape[1])]
logits, _ = utils.build_model("bitransformer", size, size).call_simple(
    *(mtf.import_tf_tensor(mesh, tf.constant(ids), shape) for ids in (inputs, targets)),
    compute_loss=False,
    mode="eval",
    variable_dtype=utils.get_variable_dtype(activation_dtype="float32"),
)
lowering = mtf.Lowering(graph, {mesh: mtf.placement_mesh_impl.PlacementMeshImpl([], {}, [""])})
with tf.Session() as session:
    tf.train.Saver().restore(session, tf.train.latest_checkpoint(model_dir))
    session.run(lowering.copy_masters_to_slices())
    values = session.run(lowering.export_to_tf_tensor(logits))
ids = json.dumps({text: [*vocabulary.encode(text), 1] for text in texts})
np.savez(out, inputs=inputs, targets=targets, logits=values, ids=ids)
