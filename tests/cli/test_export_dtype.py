"""`export --dtype`, with exact arithmetic and stock TensorFlow as the judges."""

import itertools

import numpy as np
import pytest

from tests.cli.t5_runs import gin_of, load, save, weights_of
from tfckpt_hooks.formats.casting import convert

pytestmark = pytest.mark.oldest_stack


def values(bits, dtype):
    wide = (bits.astype("u4") << 16).view("f4") if dtype == "bfloat16" else bits.view("f2")
    return wide.astype("f8")


def cast(numbers, source, target, rows=0):
    return b"".join(convert(memoryview(numbers.tobytes()), source, target, rows))


@pytest.mark.parametrize("source", ["float32", "float64"])
@pytest.mark.parametrize(("target", "infinity"), [("bfloat16", 0x7F80), ("float16", 0x7C00)])
@pytest.mark.parametrize("sign", [1, -1])
def test_each_tie_goes_to_even_and_its_neighbours_to_the_nearest(source, target, infinity, sign):
    low = np.arange(infinity - 1, dtype="u2")
    ties = ((values(low, target) + values(low + 1, target)) / 2).astype(source)
    below, above = (np.nextafter(ties, np.array(to, source)) for to in (0, np.inf))
    for numbers, wanted in [(below, low), (ties, low + low % 2), (above, low + 1)]:
        found = np.frombuffer(cast(numbers * sign, source, target), "u2")
        assert np.array_equal(found, wanted | (0x8000 if sign < 0 else 0))


@pytest.mark.parametrize("target", ["bfloat16", "float16"])
def test_what_was_not_finite_stays_so(target):
    numbers = np.array([0x7F800000, 0xFF800000, 0x7F800001, 0xFFFFFFFF], "u4").view("f4")
    found = values(np.frombuffer(cast(numbers, "float32", target), "u2"), target)
    assert list(map(str, found)) == ["inf", "-inf", "nan", "nan"]


@pytest.mark.parametrize(
    ("target", "fits", "overflows"),
    [("float16", 65519.9, 65520), ("bfloat16", 3.39e38, 3.4e38), ("float32", 3.4e38, 1e39)],
)
def test_only_what_rounds_to_infinity_overflows(target, fits, overflows):
    assert cast(np.array([fits]), "float64", target)
    with pytest.raises(OverflowError):
        cast(np.array([1.0, -overflows]), "float64", target)


@pytest.mark.parametrize("shape", [(1, 1), (3, 100_001), (100_001, 3), (700, 900)])
def test_a_matrix_of_any_shape_is_transposed(shape):
    matrix = np.arange(np.prod(shape), dtype="f4").reshape(shape)
    assert cast(matrix, "float32", "float64", shape[0]) == matrix.T.astype("f8").tobytes()


@pytest.mark.tensorflow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64"])
def test_tensorflow_loads_the_cast_weights_and_the_rest_unchanged(tfckpt, source, folder, dtype):
    import tensorflow.compat.v1 as tf

    numbers = np.array([[0.5, -3, 1024]])
    bits = (numbers.astype("f4").view("u4") >> 16).astype("u2")
    weights = {"b": bits, "empty": np.ones((0, 2), "f2"), "scalar": np.array(2.0)}
    weights.update({kind: numbers.astype(kind) for kind in ("f2", "f4", "f8")})
    rest = {"global_step": np.array(7), "f4_slot_v": np.array([1e-30], "f4")}
    assert tfckpt("export", save(source, {**weights, **rest}), folder, "--dtype", dtype).status == 0
    reader = tf.train.load_checkpoint(str(folder))
    dtypes = {name: kind.name for name, kind in reader.get_variable_to_dtype_map().items()}
    assert dtypes == {
        **dict.fromkeys(weights, dtype),
        "global_step": "int64",
        "f4_slot_v": "float32",
    }
    for name, value in {**weights, **rest, "b": numbers}.items():
        assert np.array_equal(np.asarray(reader.get_tensor(name)).astype("f8"), value), name
    assert tfckpt("verify", folder, "--deep").status == 0


@pytest.mark.parametrize(
    ("name", "flags", "file"),
    [("/w.safetensors", [], "w.safetensors"), ("", ["--format=huggingface"], "model.safetensors")],
)
def test_an_overflow_is_refused_and_leaves_nothing(tfckpt, source, folder, name, flags, file):
    weights = weights_of()
    weights["shared/embedding"][5, 5] = 131072
    save(source, weights).write("operative_config.gin", gin_of().encode())
    refusal = tfckpt("export", source, f"{folder}{name}", *flags, "--dtype=float16").err
    assert "shared/embedding holds 131072, which would overflow float16" in refusal
    assert folder.names() == []
    assert tfckpt("export", source, f"{folder}{name}", *flags, "--dtype=bfloat16").status == 0
    found = (values(bits, "bfloat16").flat for bits in load(folder.read(file)).values())
    assert max(itertools.chain(*found)) == 131072
