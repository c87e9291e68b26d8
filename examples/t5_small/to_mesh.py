"""usage: to_mesh.py model.safetensors PREFIX

Writes the weights of a T5 1.0 from the Hugging Face hub as a checkpoint for mesh.
"""

import re
import sys

import tensorflow.compat.v1 as tf
from safetensors.numpy import load_file

RENAMES = [
    (r"block\.(\d+)\.layer\.(\d+)", lambda at: f"block_{at[1]:0>3}.layer_{at[2]:0>3}"),
    (r"(final_)?layer_norm\.weight", "rms_norm.scale"),
    (r"(wi|wo)\.weight", r"\1.kernel"),
    (r"shared\.weight", "shared.embedding"),
    (r"\.weight", ""),
    (r"\.", "/"),
]

tf.disable_v2_behavior()
source, prefix = sys.argv[1:]
feeds = {}
for name, value in load_file(source).items():
    if "EncDecAttention.relative_attention_bias" in name:  # No model uses it.
        continue
    for old, new in RENAMES:
        name = re.sub(old, new, name)
    value = value if name == "shared/embedding" else value.T
    given = tf.placeholder(tf.float32, value.shape)
    tf.Variable(tf.cast(given, tf.bfloat16), name=name)
    feeds[given] = value
tf.train.create_global_step()
with tf.Session() as session:
    session.run(tf.global_variables_initializer(), feeds)
    tf.train.Saver().save(session, prefix, write_meta_graph=False)
