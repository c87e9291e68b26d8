"""`show` and `export`, with stock TensorFlow and the safetensors library as the judges."""

import json
import struct
import tempfile

import pytest

from tests.cli.runs import Bucket, Folder, shard_name
from tests.cli.test_pull_and_copy import bytes_read
from tfckpt_hooks import open_run
from tfckpt_hooks.formats.bundle import ShardWriter, TensorSpec
from tfckpt_hooks.formats.index import serialize_index
from tfckpt_hooks.formats.tensors import is_optimizer_state
from tfckpt_hooks.operations import destination
from tfckpt_hooks.policy.units import MIB
from tfckpt_hooks.testing import Fault, FaultPlan

pytestmark = pytest.mark.tensorflow


@pytest.fixture(autouse=True)
def scratch(tmp_path_factory, monkeypatch):
    """The folder for temporary files."""
    folder = Folder(tmp_path_factory.mktemp("scratch"))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture(scope="module")
def tf():
    import tensorflow.compat.v1 as tf

    return tf


@pytest.fixture(scope="module")
def saved(tf, tmp_path_factory):
    """A stock checkpoint on two devices, with every kind of tensor, and Adam's slots."""
    folder = Folder(tmp_path_factory.mktemp("saved"))
    with tf.Graph().as_default():
        numbers = tf.reshape(tf.range(5 * 6 * 7, dtype=tf.float32), [5, 6, 7])
        for name, cuts in [("rows", [2, 1, 1]), ("columns", [1, 4, 1]), ("last", [1, 1, 3])]:
            tf.get_variable(f"cut/{name}", initializer=numbers, partitioner=lambda c=cuts, **_: c)
        tf.Variable(["one", "two"], name="words", trainable=False)
        with tf.device("/cpu:1"):
            for dtype in ["bfloat16", "float16", "float64", "int8", "int64", "uint8", "bool"]:
                tf.Variable(tf.cast(numbers[0, 0, :3], dtype), name=f"of/{dtype}", trainable=False)
            tf.Variable([1 + 2j], dtype=tf.complex64, name="of/complex64", trainable=False)
            tf.Variable(tf.zeros([0, 3]), name="empty", trainable=False)
        kernel = tf.Variable([1.0, 2.0], name="kernel")
        tf.train.AdamOptimizer().minimize(
            tf.reduce_sum(kernel), tf.train.create_global_step(), [kernel]
        )
        with tf.Session(config=tf.ConfigProto(device_count={"CPU": 2})) as session:
            session.run(tf.global_variables_initializer())
            tf.train.Saver(sharded=True).save(session, f"{folder}/model.ckpt", 7)
    return folder


def load(tf, folder):
    reader = tf.train.load_checkpoint(tf.train.latest_checkpoint(str(folder)))
    dtypes = reader.get_variable_to_dtype_map()
    return {name: (dtypes[name].name, reader.get_tensor(name)) for name in dtypes}


def comparable(tensors):
    import numpy as np

    return {
        name: (dtype, np.shape(v), np.asarray(v).tolist()) for name, (dtype, v) in tensors.items()
    }


def test_show_lists_what_tensorflow_lists(tfckpt, tf, saved):
    (shown,) = tfckpt("show", saved, "--json").json["checkpoints"]
    stock = comparable(load(tf, saved))
    assert {t["name"]: (t["dtype"], tuple(t["shape"])) for t in shown["tensors"]} == {
        name: tensor[:2] for name, tensor in stock.items()
    }
    slots = [tensor["name"] for tensor in shown["tensors"] if tensor["is_slot"]]
    assert (slots, shown["slots_size"]) == (
        ["beta1_power", "beta2_power", "kernel/Adam", "kernel/Adam_1"],
        24,
    )
    assert "24 B of optimizer slots" in tfckpt("show", saved).out


def test_show_reads_no_shard(tfckpt, bucket):
    assert tfckpt("show", bucket.add_run(1, 2), "--all").out.count("2 tensors") == 2
    assert [r.name for r in bucket.emulator.requests() if ".data-" in r.name] == []


@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        ([], lambda name: True),
        (["--no-slots"], lambda name: "Adam" not in name and "beta" not in name),
        (
            ["--include", "cut*", "--include", "empty", "--exclude", "*/rows"],
            lambda name: name in ("cut/columns", "cut/last", "empty"),
        ),
    ],
)
def test_tensorflow_loads_the_chosen_tensors_unchanged(tfckpt, tf, saved, folder, flags, kept):
    for _ in range(2):
        assert tfckpt("export", saved, folder, *flags).status == 0
    wanted = {name: tensor for name, tensor in load(tf, saved).items() if kept(name)}
    assert comparable(load(tf, folder)) == comparable(wanted)
    assert (len(folder.names()), tfckpt("verify", folder, "--deep").status) == (3, 0)


def test_a_partitioned_variable_restores_from_its_joined_export(tfckpt, tf, saved, folder):
    tfckpt("export", saved, folder)
    with tf.Graph().as_default(), tf.Session() as session:
        thirds = tf.get_variable("cut/columns", [5, 6, 7], partitioner=tf.fixed_size_partitioner(3))
        tf.train.Saver().restore(session, f"{folder}/model.ckpt-7")
        assert session.run(tf.reshape(thirds, [-1])).tolist() == list(range(210))


def test_part_of_an_object_based_checkpoint_still_restores(tfckpt, tf, source, folder):
    with tf.Graph().as_default(), tf.Session() as session:
        a, b = (tf.Variable(value, use_resource=True) for value in (1.0, 2.0))
        session.run([a.initializer, b.initializer])
        tf.train.Checkpoint(a=a, b=b).save(f"{source}/ckpt", session)
        assert (
            tfckpt("export", source, folder, "--include", "a/*", "--include", "save_*").status == 0
        )
        session.run(a.assign(0))
        tf.train.Checkpoint(a=a).restore(f"{folder}/ckpt-1").expect_partial().run_restore_ops(
            session
        )
        assert session.run(a) == 1


def test_safetensors_loads_them_too(tfckpt, tf, saved, tmp_path):
    safetensors = pytest.importorskip("safetensors")
    out = tmp_path / "model.safetensors"
    refusal = tfckpt("export", saved, out)
    assert refusal.status == 1 and "words is of dtype string" in refusal.err
    assert tfckpt("export", saved, out, "--exclude", "*words").status == 0
    loaded = dict(safetensors.deserialize(out.read_bytes()))
    stock = {name: value for name, (_, value) in load(tf, saved).items() if name != "words"}
    assert {name: (t["shape"], bytes(t["data"])) for name, t in loaded.items()} == {
        name: (list(value.shape), value.tobytes()) for name, value in stock.items()
    }
    dtypes = [
        loaded[f"of/{name}"]["dtype"] for name in ("bfloat16", "float16", "uint8", "complex64")
    ]
    assert dtypes == ["BF16", "F16", "U8", "C64"]
    assert [path.name for path in tmp_path.iterdir()] == [out.name]


def test_it_downloads_only_the_chosen_tensors_and_none_twice(tfckpt, bucket, tmp_path):
    out = tmp_path / "one.safetensors"
    call = ["export", bucket.add_run(10, size=16 * MIB), out, "--include", "layer_1/*"]
    bucket.emulator.set_faults(
        FaultPlan(Fault("error", operations=["read"], name="data-", after=3))
    )
    assert (tfckpt(*call, "--deadline", 1).status, out.exists()) == (1, False)
    bucket.emulator.set_faults(None)
    assert (tfckpt(*call).status, bytes_read(bucket) // MIB) == (0, 16)
    data = out.read_bytes()
    (length,) = struct.unpack_from("<Q", data)
    assert list(json.loads(data[8 : 8 + length])) == ["layer_1/kernel"]
    assert data[8 + length :] == bucket.read(shard_name(10, 1))


def test_a_damaged_tensor_is_named_and_the_others_can_be_had(tfckpt, source, folder):
    source.add_run(10).flip(shard_name(10))
    assert "Tensor layer_0/kernel in" in tfckpt("export", source, folder).err
    assert folder.steps() == []
    assert tfckpt("export", source, folder, "--exclude", "layer_0/*").status == 0


@pytest.mark.parametrize(
    "name",
    ["checkpoint", "model.ckpt-10.index", "model.ckpt-10.data-00000-of-00001", "x.safetensors"],
)
def test_nothing_at_the_destination_is_overwritten(tfckpt, source, place, name):
    place.write(name, bytes(128))
    out = f"{place}/{name}" if name.endswith("safetensors") else place
    assert "holds something else" in tfckpt("export", source.add_run(10), out).err
    assert place.contents() == {name: bytes(128)}


def test_other_weights_of_the_same_shapes_are_not_taken_for_a_joined_export(tfckpt, saved, folder):
    out = folder.path / "cut.safetensors"
    assert tfckpt("export", saved, out, "--include", "cut/*").status == 0
    other = out.read_bytes()[:-1] + b"?"
    out.write_bytes(other)
    assert "holds something else" in tfckpt("export", saved, out, "--include", "cut/*").err
    assert folder.contents() == {out.name: other}


@pytest.mark.parametrize("name", ["x.npz", "pytorch_model.bin", "model.H5", "m.safetensor"])
def test_the_name_of_another_format_is_refused(tfckpt, source, place, name):
    result = tfckpt("export", source.add_run(10), f"{place}/{name}")
    assert (result.status, place.names()) == (2, [])
    assert "checkpoint folder" in result.err and "a .safetensors file" in result.err


@pytest.mark.parametrize("name", ["t5.1.1.base", "npz", "x.bin/run"])
def test_a_folder_may_have_dots_in_its_name(tfckpt, source, folder, name):
    assert tfckpt("export", source.add_run(10), folder.path / name).status == 0


@pytest.mark.parametrize("name", ["", "m.safetensors"])
def test_an_export_to_a_bucket_equals_one_to_a_folder(tfckpt, saved, folder, bucket, scratch, name):
    for place in (folder, bucket, bucket):
        assert tfckpt("export", saved, f"{place}/{name}", "--exclude", "words").status == 0
    assert (bucket.contents(), scratch.names()) == (folder.contents(), [])


def test_slices_that_cannot_be_joined_stay_slices(tfckpt, tf, source, folder):
    specs = {"words": ("4 2,2", ["c", "d"]), "half": ("4 0,2", [1.0, 2.0])}
    slices, values = zip(*specs.values())
    with tf.Graph().as_default(), tf.Session() as session:
        asked = {"tensor_names": list(specs), "shape_and_slices": slices}
        tensors = list(map(tf.constant, values))
        session.run(tf.raw_ops.SaveV2(prefix=f"{source}/m-1", tensors=tensors, **asked))
        assert tfckpt("export", source, folder).status == 0
        dtypes = [tensor.dtype for tensor in tensors]
        got = session.run(tf.raw_ops.RestoreV2(prefix=f"{folder}/m-1", dtypes=dtypes, **asked))
    assert [one.tolist() for one in got] == [[b"c", b"d"], [1.0, 2.0]]
    refusal = tfckpt("export", source, folder.path / "m.safetensors", "--exclude", "words")
    assert "half has slices that do not make up the whole" in refusal.err


@pytest.mark.parametrize("command", [["export", "OUT"], ["verify", "--deep", "--finite"]])
def test_small_tensors_share_requests(tfckpt, bucket, folder, command):
    data = bytearray()
    writer = ShardWriter(data.extend)
    for number in range(1500):
        writer.add_numbers(TensorSpec(f"w{number}", 1, (256,)), [bytes(1024)])
        writer.add_strings(TensorSpec(f"s{number}", 7, ()), [b"word"])
    bucket.write("m-1.data-00000-of-00001", bytes(data))
    bucket.write("m-1.index", serialize_index(writer.index))
    bucket.set_state("m-1")
    bucket.emulator.requests(clear=True)
    name, *rest = (folder if word == "OUT" else word for word in command)
    assert tfckpt(name, bucket, *rest).status == 0
    assert len([r for r in bucket.emulator.requests() if ".data-" in r.name]) == 2


@pytest.mark.parametrize("name", ["", "m.safetensors"])
def test_what_a_download_left_goes_with_the_next_export(tfckpt, bucket, folder, name):
    out = folder.path / name
    bucket.add_run(10).emulator.set_faults(FaultPlan(Fault("error", status=403, name="00001-of")))
    assert tfckpt("export", bucket, out).status == 1
    assert folder.names() and all(".partial/" in left for left in folder.names())
    bucket.emulator.set_faults(None)
    assert tfckpt("export", bucket.add_run(10, 20, size=32), out).status == 0
    assert tfckpt("export", bucket, folder.path.with_name("fresh") / name).status == 0
    assert folder.contents() == Folder(folder.path.with_name("fresh")).contents()
    assert not list(folder.path.glob(".*"))


@pytest.mark.parametrize("stopped_at", ["-10.data-00000-of-00001", "-10.index", "checkpoint"])
def test_what_a_half_placed_export_left_goes_unless_it_is_whole(
    tfckpt, source, place, scratch, monkeypatch, stopped_at
):
    def add_until(self, file):
        if file.name.endswith(stopped_at):
            raise OSError("killed")
        add(self, file)

    kind = destination._Folder if isinstance(place, Folder) else destination._Bucket
    add = kind._add
    with monkeypatch.context() as patch:
        patch.setattr(kind, "_add", add_until)
        assert tfckpt("export", source.add_run(10, size=MIB), place).status == 1
    assert tfckpt("export", source.add_run(20, size=MIB), place).status == 0
    steps = [10, 20] if stopped_at == "checkpoint" else [20]
    assert (place.steps(), len(place.names()), scratch.names()) == (steps, 2 * len(steps) + 1, [])
    assert tfckpt("verify", place, "--deep").status == 0


def test_an_interrupted_upload_goes_on(tfckpt, source, bucket, scratch):
    call = ["export", source.add_run(10, size=MIB), f"{bucket}/m.safetensors"]
    bucket.emulator.set_faults(FaultPlan(Fault("error", status=403, operations=["compose"])))
    assert tfckpt(*call).status == 1
    bucket.emulator.set_faults(None)
    bucket.emulator.requests(clear=True)
    assert (tfckpt(*call).status, bucket.names(), scratch.names()) == (0, ["m.safetensors"], [])
    assert sum(request.bytes_in for request in bucket.emulator.requests()) < MIB


def test_a_second_export_to_the_same_place_is_refused(tfckpt, source, folder):
    refusals = []

    def meanwhile(update):
        if update.finished and not refusals:
            refusals.append(tfckpt("export", source, folder).err)

    with open_run(source.add_run(10).path) as run:
        run.export(folder.path, progress=meanwhile)
    assert "Another process is exporting" in refusals[0]
    assert tfckpt("verify", folder, "--deep").status == 0


@pytest.mark.parametrize("command", ["pull", "copy"])
def test_what_a_pull_or_copy_left_goes_with_the_next(tfckpt, bucket, folder, command):
    out = folder if command == "pull" else Bucket(bucket.emulator, f"{bucket.prefix}-copy")
    refusal = Fault("error", status=403, operations=["read", "compose"], name="00001-of")
    bucket.add_run(10).emulator.set_faults(FaultPlan(refusal))
    assert tfckpt(command, bucket, out).status == 1
    bucket.emulator.set_faults(None)
    assert [name for name in out.names() if "/parts/10-" in name]
    jobs = [".tfckpt/parts/30-ab/index.0-9", ".tfckpt/parts/30-ab/shard0.index"]
    for name in jobs:
        out.write(name, b"of a job")
    assert tfckpt(command, bucket.add_run(10, 20), out).status == 0
    assert [name for name in out.names() if "/parts/" in name] == jobs


def test_all_keeps_the_latest_and_a_typo_is_refused(tfckpt, source, folder):
    source.add_run(10, 20).set_state("model.ckpt-10")
    assert "There are: layer_0/kernel" in tfckpt("export", source, folder, "--include", "lay").err
    with open_run(source.path) as run:
        assert run.export(folder.path, all=True, include="*_0/*").tensors == ("layer_0/kernel",)
    assert (folder.steps(), folder.state().latest) == ([10, 20], "model.ckpt-10")


@pytest.mark.parametrize(
    ("name", "is_slot"),
    [
        ("w_slot_vr", True),
        ("w/adam_m", True),
        ("w_momentum_v", True),
        ("dnn/kernel/t_0/Adagrad", True),
        ("w/RMSProp_1", True),
        ("model/w/.OPTIMIZER_SLOT/optimizer/m/.ATTRIBUTES/VARIABLE_VALUE", True),
        ("training/Adam/w/m", True),
        ("w/ExponentialMovingAverage", False),
        ("attention_slot_v", False),
        ("global_step", False),
    ],
)
def test_slots_are_known_by_name(name, is_slot):
    assert is_optimizer_state(name, {"w"}) == is_slot
