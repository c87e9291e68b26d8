"""A T5 in mesh and in transformers: its configuration, and the name and shape of each weight."""

from __future__ import annotations

from typing import Any, Iterator, Mapping, NamedTuple

from tfckpt_hooks.formats.gin_config import Bindings
from tfckpt_hooks.formats.wire import FormatError

EMBEDDING = "shared/embedding"
_MT5_ROWS = 250112
_MAX_LAYERS = 1000
_LAYERS = {
    "encoder": ["SelfAttention", "DenseReluDense"],
    "decoder": ["SelfAttention", "EncDecAttention", "DenseReluDense"],
}
_SIZES = {
    "d_model": "Unitransformer.d_model",
    "d_ff": "DenseReluDense.hidden_size",
    "d_kv": "SelfAttention.key_value_size",
    "num_heads": "SelfAttention.num_heads",
    "relative_attention_num_buckets": "SelfAttention.relative_attention_num_buckets",
}
# Mesh's gelu is the tanh form, which transformers calls gelu_new unless it is gated.
_ACTIVATIONS = {
    "relu": ["relu"],
    "gelu_new": ["gelu"],
    "silu": ["swish"],
    "gated-relu": ["relu", "linear"],
    "gated-gelu": ["gelu", "linear"],
    "gated-silu": ["swish", "linear"],
}
# What transformers has no setting for. Several of these would show in no tensor's name or shape.
_FIXED = {
    "run.model_type": "bitransformer",
    "MtfModel.model_type": "bitransformer",
    "make_bitransformer.bitransformer_cls": "@Bitransformer",
    "make_bitransformer.encoder_name": "encoder",
    "make_bitransformer.decoder_name": "decoder",
    "make_layer_stack.layer_stack_cls": "@LayerStack",
    "get_vocab_embedding_cls.cls": "@VocabEmbedding",
    "enc_dec_attention.attention_fn": "@attention",
    "unit_scaling_convention.value": False,
    "Bitransformer.shared_embedding": True,
    "DenseReluDense.use_bias": False,
    "EncDecAttention.relative_attention_type": None,
    "SelfAttention.relative_attention_type": "bias_shared",
    "Unitransformer.ensemble": None,
    "Unitransformer.input_full_attention": False,
    "Unitransformer.positional_embedding": False,
    "Unitransformer.sinusoid_positional_embedding": False,
    "VocabEmbedding.scale_variable_like_classifier_weights": False,
    **{
        f"{layer}.{name}": value
        for layer in ("SelfAttention", "EncDecAttention")
        for name, value in [
            ("attention_func", None),
            ("attention_kwargs", None),
            ("fold_scaling_into_initializer", True),
            ("num_memory_heads", 0),
            ("shared_kv", False),
        ]
    },
}
_SUBLAYERS = {
    "LayerStack.sublayers_initial": [],
    "LayerStack.sublayers_per_layer": ["rms_norm", "call_layer", "residual"],
    "LayerStack.sublayers_final": ["rms_norm"],
}


class Weight(NamedTuple):
    spellings: tuple[str, ...]  # Its names in mesh, of which a checkpoint has one.
    shape: tuple[int, ...]  # In mesh.
    name: str  # In transformers.
    is_transposed: bool


def config_of(gin: Bindings, rows: int) -> dict[str, Any]:
    """Returns config.json for an embedding with that many rows, or raises FormatError."""
    for stack in _LAYERS:
        _require_t5(gin, stack)
    sizes = {key: _size(name, _in_both(gin, name)) for key, name in _SIZES.items()}
    for name, key in [("num_heads", "num_heads"), ("key_value_size", "d_kv")]:
        _require(gin, "decoder", f"EncDecAttention.{name}", sizes[key])
    for key, stack in [("num_layers", "encoder"), ("num_decoder_layers", "decoder")]:
        name = "make_layer_stack.num_layers"
        sizes[key] = _size(f"{stack}/{name}", gin.get(stack, name), _MAX_LAYERS)
    # Early releases have no such setting, nor `use_bias`. Gin leaves out a function that is bound.
    is_early = gin.get("encoder", "DenseReluDense.use_bias") is None
    activation = _in_both(gin, "DenseReluDense.activation", "relu" if is_early else None)
    if activation is None:
        raise FormatError("it does not name DenseReluDense.activation. Add that, such as 'gelu'")
    known = [key for key, names in _ACTIVATIONS.items() if names in (activation, [activation])]
    if not known:
        raise FormatError(f"DenseReluDense.activation = {activation!r} has no equivalent")
    is_tied = bool(gin.get("decoder", "Unitransformer.shared_embedding_and_softmax_weights"))
    is_mt5 = rows == _MT5_ROWS and not is_tied
    # Mesh ignores LayerStack's epsilon in the releases that have the sublayer.
    epsilon = gin.get("", "sublayer_rms_norm.epsilon", _in_both(gin, "LayerStack.norm_epsilon"))
    dropout = gin.get("encoder", "DenseReluDense.dropout_rate", 0)
    return {
        "architectures": [f"{'MT5' if is_mt5 else 'T5'}ForConditionalGeneration"],
        "model_type": "mt5" if is_mt5 else "t5",
        "is_encoder_decoder": True,
        "vocab_size": rows,
        **sizes,
        "relative_attention_max_distance": 128,
        "feed_forward_proj": known[0],
        "tie_word_embeddings": is_tied,
        "layer_norm_epsilon": _fraction("the norms' epsilon", 1e-6 if epsilon is None else epsilon),
        "dropout_rate": _fraction("DenseReluDense.dropout_rate", dropout),
        "pad_token_id": 0,
        "eos_token_id": 1,
        "decoder_start_token_id": 0,
    }


def weights_of(config: Mapping[str, Any]) -> Iterator[Weight]:
    """Yields every weight that a model with this config has."""
    width, rows = config["d_model"], config["vocab_size"]
    yield Weight((EMBEDDING,), (rows, width), "shared.weight", False)
    for stack, depth in zip(_LAYERS, (config["num_layers"], config["num_decoder_layers"])):
        for block in range(depth):
            for number, layer in enumerate(_LAYERS[stack]):
                mesh = f"{stack}/block_{block:03}/layer_{number:03}"
                ours = f"{stack}.block.{block}.layer.{number}"
                yield _norm(mesh, ours, "layer_norm", width)
                for name, shape in _matrices(config, layer, block).items():
                    target = f"{ours}.{layer}.{name.partition('/')[0]}.weight"
                    yield Weight((f"{mesh}/{layer}/{name}",), shape, target, True)
        yield _norm(stack, stack, "final_layer_norm", width)
    if not config["tie_word_embeddings"]:
        yield Weight(("decoder/logits/kernel",), (width, rows), "lm_head.weight", True)


def _norm(mesh: str, ours: str, name: str, width: int) -> Weight:
    spellings = (f"{mesh}/rms_norm/scale", f"{mesh}/{name}/scale")
    return Weight(spellings, (width,), f"{ours}.{name}.weight", False)


def _matrices(config: Mapping[str, Any], layer: str, block: int) -> dict[str, tuple[int, int]]:
    width, heads = config["d_model"], config["num_heads"]
    if layer == "DenseReluDense":
        is_gated = config["feed_forward_proj"].startswith("gated-")
        inputs = ["wi_0/kernel", "wi_1/kernel"] if is_gated else ["wi/kernel"]
        inner, output = config["d_ff"], "wo/kernel"
    else:
        inputs, inner, output = ["q", "k", "v"], heads * config["d_kv"], "o"
    shapes = {**dict.fromkeys(inputs, (width, inner)), output: (inner, width)}
    if layer == "SelfAttention" and block == 0:
        shapes["relative_attention_bias"] = (heads, config["relative_attention_num_buckets"])
    return shapes


def _require_t5(gin: Bindings, stack: str) -> None:
    for name, value in _FIXED.items():
        _require(gin, stack, name, value)
    _require(gin, stack, "make_layer_stack.layers", [f"@{layer}" for layer in _LAYERS[stack]])
    if gin.get(stack, "LayerStack.norm_epsilon") is not None:
        return  # Mesh then ignores the sublayers.
    for name, wanted in _SUBLAYERS.items():
        found = gin.get(stack, name)
        names = [str(one) for one in found] if isinstance(found, list) else []
        for prefix in ("@sublayer_", "legacy_", "final_"):
            names = [one.replace(prefix, "") for one in names]
        if found is not None and [one for one in names if one != "dropout"] != wanted:
            raise FormatError(f"{name} = {found!r} has no equivalent")


def _require(gin: Bindings, stack: str, name: str, wanted: Any) -> None:
    found = gin.get(stack, name, wanted)
    if (found or None) != (wanted or None):
        raise FormatError(f"{name} = {found!r} has no equivalent; only {wanted!r} has")


def _in_both(gin: Bindings, name: str, default: Any = None) -> Any:
    encoder, decoder = (gin.get(stack, name, default) for stack in _LAYERS)
    if encoder != decoder:
        raise FormatError(
            f"{name} is {encoder!r} in the encoder and {decoder!r} in the decoder, "
            "which has no equivalent"
        )
    return encoder


def _size(name: str, value: Any, most: int = 2**31) -> int:
    if value is None:
        raise FormatError(f"it does not set {name}")
    if type(value) is not int or not 0 < value <= most:
        raise FormatError(f"{name} is {value!r}, not a whole number from 1 to {most}")
    return value


def _fraction(name: str, value: Any) -> float:
    if not isinstance(value, (int, float)) or not 0 <= value <= 1:
        raise FormatError(f"{name} is {value!r}, not a number from 0 to 1")
    return float(value)
