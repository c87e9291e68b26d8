"""Stock TensorFlow as the judge, in both directions."""

import random
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.formats.seeded import seeded
from tfckpt_hooks.formats import bundle, crc, floats, names
from tfckpt_hooks.formats.bundle import ShardWriter, TensorSpec
from tfckpt_hooks.formats.index import merge_indexes, parse_index, serialize_index, tensor_name
from tfckpt_hooks.formats.state import State, parse_state, serialize_state
from tfckpt_hooks.formats.tensors import list_tensors

pytestmark = [pytest.mark.tensorflow, pytest.mark.every_stack]

DTYPES = "float16 bfloat16 float32 float64 int8 uint8 int16 int32 int64 bool complex64 string"
TENSORS = st.dictionaries(
    st.text("ab/_0é", min_size=1, max_size=8),
    st.tuples(st.sampled_from(DTYPES.split()), st.lists(st.integers(0, 4), max_size=3)),
    min_size=1,
    max_size=8,
)
PATHS = st.text("ab \"'\\#%:\té日😀", min_size=1, max_size=12).map("/runs/{}-7".format)


@pytest.fixture(scope="module")
def tf():
    import tensorflow.compat.v1 as tf

    return tf


def make(tf, name, dtype, shape, slice_spec=""):
    """A (spec, array) pair."""
    import numpy as np

    rng, dtype, count = random.Random(name), tf.as_dtype(dtype), int(np.prod(shape))
    if dtype == tf.string:
        flat = np.array([b"s" * rng.choice([0, 1, 200]) for _ in range(count)], object)
    else:
        flat = np.array([rng.randrange(100) for _ in range(count)], np.float32)
    array = flat.astype(dtype.as_numpy_dtype).reshape(shape)
    return TensorSpec(name, dtype.as_datatype_enum, tuple(shape), slice_spec), array


def save_stock(tf, folder, shards):
    with tf.Graph().as_default(), tf.Session() as session:
        parts = [str(folder / f"part{number}") for number in range(len(shards))]
        for part, tensors in zip(parts, shards):
            inputs = [tf.placeholder(tf.as_dtype(spec.dtype)) for spec, _ in tensors]
            save = tf.raw_ops.SaveV2(
                prefix=part,
                tensor_names=[spec.name for spec, _ in tensors],
                shape_and_slices=[spec.slice_spec for spec, _ in tensors],
                tensors=inputs,
            )
            session.run(save, dict(zip(inputs, (array for _, array in tensors))))
        merge = tf.raw_ops.MergeV2Checkpoints(
            checkpoint_prefixes=parts,
            destination_prefix=str(folder / "stock"),
            delete_old_dirs=False,
        )
        session.run(merge)


def save_ours(folder, shards):
    indexes = []
    for number, tensors in enumerate(shards):
        with shard_path(folder / "ours", number, len(shards)).open("wb") as file:
            writer = ShardWriter(file.write)
            for spec, array in tensors:
                if array.dtype == object:
                    writer.add_strings(spec, list(array.flat))
                else:
                    writer.add_numbers(spec, [array.tobytes()[:3], array.tobytes()[3:]])
        indexes.append(writer.index)
    (folder / "ours.index").write_bytes(serialize_index(merge_indexes(indexes)))


def shard_path(prefix, number, count):
    return Path(f"{prefix}.{names.data_suffix(number, count)}")


def checked_bundle(prefix):
    """The index and the shards, having checked that the one predicts the others."""
    index = parse_index(Path(f"{prefix}.index").read_bytes())
    assert all(tensor.parts for tensor in list_tensors(index))
    shards = []
    for number, contents in enumerate(index.by_shard()):
        data = shard_path(prefix, number, index.shard_count).read_bytes()
        assert bundle.shard_size(contents) == len(data)

        def read(start, end, data=data):
            return [data[start:end]]

        assert bundle.shard_crc(contents, read) == crc.crc32c(data)
        assert len(bundle.check_tensors(contents, read)) == len(contents)
        shards.append(data)
    return index, shards


def save_both_ways(tf, folder, shards):
    """Checks that the two bundles are equal, and returns TensorFlow's reader of ours."""
    save_stock(tf, folder, shards)
    save_ours(folder, shards)
    assert checked_bundle(folder / "ours") == checked_bundle(folder / "stock")
    return tf.train.NewCheckpointReader(str(folder / "ours"))


def restore(tf, prefix, specs):
    with tf.Graph().as_default(), tf.Session() as session:
        tensors = tf.raw_ops.RestoreV2(
            prefix=str(prefix),
            tensor_names=[spec.name for spec in specs],
            shape_and_slices=[""] * len(specs),
            dtypes=[tf.as_dtype(spec.dtype) for spec in specs],
        )
        return session.run(tensors)


@seeded(25)
@given(tensors=TENSORS, shard_count=st.integers(1, 3))
@example(tensors={dtype: (dtype, [2, 3]) for dtype in DTYPES.split()}, shard_count=2)
@example(tensors={"a": ("string", [0]), "b": ("float32", [0]), "c": ("string", [])}, shard_count=3)
def test_bundles_equal_stock_ones_and_restore(tf, tmp_path_factory, tensors, shard_count):
    folder = tmp_path_factory.mktemp("bundle")
    made = [make(tf, name, *kind) for name, kind in tensors.items()]
    shards = [made[start::shard_count] for start in range(min(shard_count, len(made)))]
    reader = save_both_ways(tf, folder, shards)
    assert reader.get_variable_to_shape_map() == {n: shape for n, (_, shape) in tensors.items()}
    for (_, array), restored in zip(made, restore(tf, folder / "ours", [s for s, _ in made])):
        if array.dtype == object:
            assert array.tolist() == (restored.tolist() if array.shape else restored)
        else:
            assert restored.tobytes() == array.tobytes()


@seeded(10)
@given(first=st.integers(1, 20_000), second=st.integers(1, 200))
@example(first=63, second=64)
@example(first=8192, second=8191)
def test_slices_in_different_shards_restore_as_one_tensor(tf, tmp_path_factory, first, second):
    rows = first + second
    top = make(tf, "é/w", "int32", [first, 2], f"{rows} 2 0,{first}:-")
    bottom = make(tf, "é/w", "int32", [second, 2], f"{rows} 2 {first},{second}:0,2")
    whole = make(tf, "whole", "int32", [3], "3 0,3")
    folder = tmp_path_factory.mktemp("slices")
    reader = save_both_ways(tf, folder, [[top, whole], [bottom]])
    assert reader.get_tensor("é/w").tolist() == top[1].tolist() + bottom[1].tolist()
    assert set(map(tensor_name, checked_bundle(folder / "stock")[0].entries)) == {"é/w", "whole"}


def test_an_index_of_several_blocks_is_read_both_ways(tf, tmp_path):
    tensors = [make(tf, f"{number:03}" + "x" * 3000, "int32", [1]) for number in range(200)]
    reader = save_both_ways(tf, tmp_path, [tensors])
    assert (tmp_path / "stock.index").stat().st_size > 2 * 256 * 1024
    assert all(reader.get_tensor(spec.name) == array for spec, array in tensors)


def test_the_checksum_of_variants_is_predicted(tf, tmp_path):
    with tf.Graph().as_default(), tf.Session() as session:
        iterator = tf.data.make_initializable_iterator(tf.data.Dataset.range(9).shuffle(4))
        saver = tf.train.Saver([tf.data.experimental.make_saveable_from_iterator(iterator)])
        session.run(iterator.initializer)
        session.run(iterator.get_next())
        saver.save(session, str(tmp_path / "stock"), write_meta_graph=False)
    index, _ = checked_bundle(tmp_path / "stock")
    assert [entry.dtype for entry in index.entries.values()] == [tf.variant.as_datatype_enum]


@seeded(30)
@given(paths=st.lists(PATHS, min_size=1, max_size=4), time=st.floats(1, 2e9))
def test_state_files_are_read_both_ways(tf, tmp_path_factory, paths, time):
    folder = tmp_path_factory.mktemp("state")
    state = State(paths[-1], tuple(paths), (time,) * len(paths), time)
    tf.train.update_checkpoint_state(
        str(folder),
        paths[-1],
        list(paths),
        all_model_checkpoint_timestamps=state.timestamps,
        last_preserved_timestamp=time,
    )
    stock = tf.train.get_checkpoint_state(str(folder))
    assert parse_state((folder / "checkpoint").read_bytes()) == state

    with_ledger = state._replace(retiring=((paths[0], time),))
    (folder / "checkpoint").write_bytes(serialize_state(with_ledger))
    assert tf.train.get_checkpoint_state(str(folder)) == stock


@pytest.mark.parametrize("name", ["float8_e5m2", "float8_e4m3fn"])
def test_each_float_of_one_byte_is_as_finite_as_tensorflow_says(tf, name):
    import numpy as np

    if tf.__version__.startswith("2.2."):
        pytest.skip("this TensorFlow has no float8")
    values = np.frombuffer(bytes(range(256)), tf.as_dtype(name).as_numpy_dtype).astype("float32")
    kinds = floats.NAN * np.isnan(values) + floats.INFINITE * np.isinf(values)
    assert [floats.worst_value(bytes([0, n]), name) for n in range(256)] == kinds.tolist()
