"""A T5 1.0 with made-up weights, as mesh leaves it. It needs no TensorFlow."""

import json
import struct

import numpy as np

from tfckpt_hooks.formats import names
from tfckpt_hooks.formats.bundle import ShardWriter, TensorSpec
from tfckpt_hooks.formats.index import merge_indexes, serialize_index

DTYPES = {"float32": 1, "float64": 2, "int64": 9, "uint16": 14, "float16": 19}  # 14 is bfloat16.
STORED = {"F32": "<f4", "F64": "<f8", "I64": "<i8", "BF16": "<u2", "F16": "<f2"}
GIN = """import a.module.that.is.not.installed

# Macros:
d_model = {width}
num_layers = {layers}

decoder/DenseReluDense.hidden_size = {hidden}
encoder/DenseReluDense.hidden_size = {hidden}
decoder/make_layer_stack.layers = \\
    [@mesh_tensorflow.transformer.transformer_layers.SelfAttention,
     @mesh_tensorflow.transformer.transformer_layers.EncDecAttention,
     @mesh_tensorflow.transformer.transformer_layers.DenseReluDense]
transformer.make_layer_stack.num_layers = %num_layers
run.batch_size = ('tokens_per_batch', %not_set)
run.mesh_shape = @os.abort()
SelfAttention.key_value_size = {d_kv}
SelfAttention.num_heads = 3
SelfAttention.relative_attention_num_buckets = 32
decoder/Unitransformer.shared_embedding_and_softmax_weights = True
Unitransformer.d_model = %d_model
"""


def gin_of(width=8, hidden=20, d_kv=4, layers=1):
    return GIN.format(width=width, hidden=hidden, d_kv=d_kv, layers=layers)


def shapes_of(width=8, hidden=20, d_kv=4, layers=1, rows=128):
    attention = {**dict.fromkeys("qkv", (width, 3 * d_kv)), "o": (3 * d_kv, width)}
    dense = {"wi/kernel": (width, hidden), "wo/kernel": (hidden, width)}
    shapes = {"shared/embedding": (rows, width)}
    for stack, middle in [("encoder", []), ("decoder", ["EncDecAttention"])]:
        shapes[f"{stack}/rms_norm/scale"] = (width,)
        shapes[f"{stack}/block_000/layer_000/SelfAttention/relative_attention_bias"] = (3, 32)
        for block in range(layers):
            for number, layer in enumerate(["SelfAttention", *middle, "DenseReluDense"]):
                scope = f"{stack}/block_{block:03}/layer_{number:03}"
                shapes[f"{scope}/rms_norm/scale"] = (width,)
                for name, shape in (dense if "Dense" in layer else attention).items():
                    shapes[f"{scope}/{layer}/{name}"] = shape
    return shapes


def weights_of(seed=0, **sizes):
    random = np.random.default_rng(seed)
    return {name: random.random(shape, "f4") for name, shape in shapes_of(**sizes).items()}


def save(place, tensors, step=1, shards=2):
    items, indexes = sorted(tensors.items()), []
    for shard in range(shards):
        pieces = []
        writer = ShardWriter(pieces.append)
        for name, value in items[shard::shards]:
            spec = TensorSpec(name, DTYPES[value.dtype.name], value.shape)
            writer.add_numbers(spec, [value.tobytes()])
        place.write(f"model.ckpt-{step}.{names.data_suffix(shard, shards)}", b"".join(pieces))
        indexes.append(writer.index)
    place.write(f"model.ckpt-{step}.index", serialize_index(merge_indexes(indexes)))
    place.write("checkpoint", b'model_checkpoint_path: "model.ckpt-%d"' % step)
    return place


def load(data):
    """Reads a .safetensors file. A bfloat16 comes as its bits."""
    (length,) = struct.unpack_from("<Q", data)
    body, header = data[8 + length :], json.loads(data[8 : 8 + length])
    header.pop("__metadata__", None)
    return {
        name: np.frombuffer(body[slice(*one["data_offsets"])], STORED[one["dtype"]]).reshape(
            one["shape"]
        )
        for name, one in header.items()
    }
