"""`export --format huggingface`. In tests/entry_points, transformers itself judges the result."""

import json
import os
import struct
import subprocess
import sys
import tempfile
import time

import numpy as np
import pytest

from tests.cli.runs import Bucket, Folder
from tests.cli.t5_runs import gin_of, load, save, weights_of
from tests.cli.test_pull_and_copy import bytes_read
from tfckpt_hooks import open_run
from tfckpt_hooks.formats.wire import bytes_field, fixed32_field, number_field
from tfckpt_hooks.operations import destination
from tfckpt_hooks.operations.export import Export
from tfckpt_hooks.operations.tensors import Selection
from tfckpt_hooks.storage.location import parse_location
from tfckpt_hooks.testing import Fault, FaultPlan

pytestmark = pytest.mark.oldest_stack

FORMAT, GIN = "--format=huggingface", "operative_config.gin"
WI = "encoder/block_000/layer_001/DenseReluDense/wi/kernel"
OUR_WI = "encoder.block.0.layer.1.DenseReluDense.wi.weight"
STATE = {"global_step": np.array(1), f"{WI}_slot_v": np.ones((8, 20), "f4")}


@pytest.fixture(autouse=True)
def scratch(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("scratch")))


@pytest.fixture
def t5(source):
    source.write(GIN, gin_of().encode())
    return save(source, {**weights_of(), **STATE})


def sentencepiece(count, kinds=(3, 3, 2), model_type=1):
    pieces = [
        bytes_field(1, b"p%d" % n) + fixed32_field(2, 0xBF800000) + number_field(3, kind)
        for n, kind in enumerate([*kinds, *[1] * (count - 3)])
    ]
    specs = bytes_field(2, number_field(3, model_type)) + bytes_field(3, b"")
    return b"".join(bytes_field(1, piece) for piece in pieces) + specs


def export_in_shards(source, out):
    with open_run(str(source)) as run:
        export = Export(
            run._public(), Selection((), (), True), None, "huggingface", None, None, 5000
        )
        export.write(parse_location(str(out)), None, False)


def test_every_weight_is_renamed_and_the_matrices_are_transposed(tfckpt, t5, place):
    for _ in range(2):
        result = tfckpt("export", t5, place, FORMAT)
        assert (result.status, place.names()) == (0, ["config.json", "model.safetensors"])
    assert "No tokenizer is written" in result.err
    found, weights = load(place.read("model.safetensors")), weights_of()
    assert np.array_equal(found[OUR_WI], weights[WI].T)
    wanted = [value if "shared" in name else value.T for name, value in weights.items()]
    assert sorted(v.tobytes() for v in found.values()) == sorted(v.tobytes() for v in wanted)
    config = json.loads(place.read("config.json"))
    assert [config[key] for key in ("d_model", "d_ff", "d_kv", "vocab_size")] == [8, 20, 4, 128]


@pytest.mark.tensorflow
def test_partitions_and_the_older_norms_give_the_same_export(tfckpt, t5, tmp_path):
    import tensorflow.compat.v1 as tf

    other = Folder(tmp_path / "other")
    other.write(GIN, t5.read(GIN))
    with tf.Graph().as_default():
        for number, (name, value) in enumerate(weights_of().items()):
            name = name.replace("coder/rms", "coder/final_layer").replace("/rms", "/layer")
            cut = tf.fixed_size_partitioner(3, number % value.ndim)
            tf.get_variable(name, initializer=tf.constant(value), partitioner=cut)
        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            tf.train.Saver().save(session, f"{other}/model.ckpt", 1, write_meta_graph=False)
    outs = Folder(tmp_path / "a"), Folder(tmp_path / "b")
    assert [tfckpt("export", *pair, FORMAT).status for pair in zip((t5, other), outs)] == [0, 0]
    assert outs[0].contents() == outs[1].contents()


def test_a_large_model_is_in_shards_that_the_index_names(tfckpt, t5, folder):
    export_in_shards(t5, folder)
    homes = json.loads(folder.read("model.safetensors.index.json"))["weight_map"]
    shards = [name for name in folder.names() if name.endswith(".safetensors")]
    assert homes == {key: name for name in shards for key in load(folder.read(name))}
    assert (len(homes), shards[0]) == (len(weights_of()), "model-00001-of-00003.safetensors")
    assert "index.json holds something else" in tfckpt("export", t5, folder, FORMAT).err


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("d_model = 16", "shared/embedding is [128, 8] and not [128, 16]"),
        ("num_layers = 2", "lacks encoder/block_001/"),
        ("num_layers = 10000000000", "from 1 to 1000"),
        ("d_model = '8'", "not a whole number"),
        ("d_model = None", "does not set Unitransformer.d_model"),
        ("d_model = %nothing", "%nothing"),
        ("d_model = [%d_model, %d_model]", "expands to over 100"),
        ("decoder/SelfAttention.num_heads = 6", "3 in the encoder and 6 in the decoder"),
        ("EncDecAttention.num_heads = 6", "EncDecAttention.num_heads = 6"),
        ("DenseReluDense.activation = ['gelu', 'linear']", "no place for decoder/"),
        ("DenseReluDense.activation = 'tanh'", "'tanh' has no equivalent"),
        ("DenseReluDense.use_bias = False", "does not name DenseReluDense.activation"),
        ("encoder/make_layer_stack.layers = [@SelfAttention, @mine.DenseReluDense]", "@mine"),
        ("decoder/Unitransformer.shared_embedding_and_softmax_weights = False", "logits/kernel"),
        ("unit_scaling_convention.value = True", "unit_scaling_convention"),
        ("decoder/SelfAttention.fold_scaling_into_initializer = False", "fold_scaling"),
        ("encoder/make_layer_stack.layers = [@TalkingHeadsSelfAttention]", "TalkingHeads"),
        ("make_bitransformer.encoder_name = 'decoder'", "encoder_name"),
        (
            "LayerStack.sublayers_per_layer = "
            "[@sublayer_call_layer, @sublayer_residual, @sublayer_rms_norm]",
            "sublayers_per_layer",
        ),
        ("sublayer_rms_norm.epsilon = 'small'", "epsilon"),
        ("include 'other.gin'", "includes other.gin"),
        ("x = [1,", "cannot be parsed"),
        ("x = {[]: 1}", "cannot be parsed"),
        ("x = __import__('os').abort()", "cannot be parsed"),
        pytest.param("x = " + "[" * 5000 + "]" * 5000, "over 32 brackets", id="deep"),
        pytest.param("x = " + "'a' " * 50000, "over 100 strings", id="strings"),
        pytest.param("#" * 2**18, "over 256 KiB", id="large"),
    ],
)
def test_a_config_that_does_not_fit_is_refused_by_its_cause(tfckpt, t5, folder, line, cause):
    t5.write(GIN, (gin_of() + line).encode())
    result = tfckpt("export", t5, folder, FORMAT)
    assert (result.status != 0, folder.path.exists()) == (True, False)
    assert cause in result.err


def test_a_config_from_windows_is_read(tfckpt, t5, folder):
    t5.write(GIN, gin_of().replace("\n", "\r\n").encode("utf-8-sig"))
    assert tfckpt("export", t5, folder, FORMAT).status == 0


def test_a_missing_config_is_named(tfckpt, t5, folder):
    t5.delete(GIN)
    assert f"{GIN} is missing" in tfckpt("export", t5, folder, FORMAT).err


def test_no_weight_is_dropped_unless_the_user_says_so(tfckpt, t5, folder):
    save(t5, {**weights_of(), "head/kernel": np.ones(2, "f4")})
    assert "no place for head/kernel" in tfckpt("export", t5, folder, FORMAT).err
    assert "It lacks" in tfckpt("export", t5, folder, FORMAT, "--include=encoder/*").err
    assert tfckpt("export", t5, folder, FORMAT, "--exclude=head/*").status == 0


@pytest.mark.parametrize(("pieces", "extra_ids"), [(20, 100), (120, 0)])
def test_a_vocabulary_can_be_added_later(tfckpt, t5, place, tmp_path, pieces, extra_ids):
    out = Folder(tmp_path / "out")
    place.write("words.model", sentencepiece(pieces))
    assert tfckpt("export", t5, out, FORMAT).status == 0
    result = tfckpt("export", t5, out, FORMAT, f"--vocabulary={place}/words.model")
    assert (result.status, "tokenizer" in result.err) == (0, False)
    assert out.read("spiece.model") == sentencepiece(pieces)
    assert json.loads(out.read("tokenizer_config.json"))["extra_ids"] == extra_ids
    vocab = json.loads(out.read("tokenizer.json"))["model"]["vocab"]
    assert (len(vocab), vocab[5]) == (120, ["p5", -1])


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (sentencepiece(129), "the embedding's 128 rows"),
        (sentencepiece(20, kinds=(2, 3, 3)), "ids 0, 1 and 2"),
        (sentencepiece(20, model_type=2), "BPE"),
        (sentencepiece(20)[:-20], "not a whole SentencePiece model"),
        (b"<pad>\t0\n</s>\t0\n", "not a whole SentencePiece model"),
        (struct.pack("<Q", 10), "not a whole SentencePiece model"),
        (None, "no such file"),
    ],
    ids=range(7),
)
def test_a_vocabulary_that_does_not_fit_is_refused(tfckpt, t5, folder, data, cause):
    if data:
        t5.write("words.model", data)
    assert cause in tfckpt("export", t5, folder, FORMAT, f"--vocabulary={t5}/words.model").err
    assert not folder.path.exists()


def test_bytes_are_not_guessed_from_the_embedding_alone(tfckpt, t5, folder):
    assert "has 128" in tfckpt("export", t5, folder, FORMAT, "--vocabulary=bytes").err
    save(t5, weights_of(rows=384))
    assert "No tokenizer" in tfckpt("export", t5, folder, FORMAT).err
    assert tfckpt("export", t5, folder, FORMAT, "--vocabulary=bytes").status == 0
    assert b"ByT5Tokenizer" in folder.read("tokenizer_config.json")


@pytest.mark.parametrize("placed", range(1, 5))
def test_the_folder_has_no_config_until_it_is_whole(t5, place, tmp_path, monkeypatch, placed):
    kind = destination._Bucket if isinstance(place, Bucket) else destination._Folder
    add, added = kind._add, []

    def add_some(self, file):
        if len(added) == placed:
            raise KeyboardInterrupt
        added.append(add(self, file))

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(kind, "_add", add_some)
        export_in_shards(t5, place)
    assert "config.json" not in place.names()
    save(t5, weights_of(seed=1), step=2)  # Training has gone on.
    clean = Folder(tmp_path / "clean")
    for out in (place, clean):
        export_in_shards(t5, out)
    assert place.contents() == clean.contents()


@pytest.mark.parametrize("moved_on", [False, True])
def test_a_killed_export_keeps_only_what_is_still_right(tfckpt, bucket, tmp_path, moved_on):
    sizes = {"width": 256, "hidden": 4096}
    bucket.write(GIN, gin_of(**sizes).encode())
    weights, out, clean = weights_of(**sizes), Folder(tmp_path / "out"), Folder(tmp_path / "clean")
    save(bucket, weights, shards=len(weights))
    last = f"data-{sorted(weights).index(WI):05}"
    bucket.emulator.set_faults(FaultPlan(Fault("error", name=last)))
    command = [sys.executable, "-m", "tfckpt_hooks.cli", "export", bucket.url, out.url, FORMAT]
    with subprocess.Popen(command) as process:
        # The journal has 64 bytes for each of the 16 matrices that come before the failing one.
        while sum(path.stat().st_size for path in out.path.glob(".*/.journal")) < 16 * 64:
            assert process.poll() is None
            time.sleep(0.05)
        process.kill()
    assert "config.json" not in out.names()
    bucket.emulator.set_faults(None)
    if moved_on:
        save(bucket, weights_of(seed=1, **sizes), step=2)
    bucket.emulator.requests(clear=True)
    assert tfckpt("export", bucket, out, FORMAT).status == 0
    assert moved_on or bytes_read(bucket) < 0.8 * sum(value.nbytes for value in weights.values())
    assert tfckpt("export", bucket, clean, FORMAT).status == 0
    assert out.contents() == clean.contents()


def test_a_damaged_weight_is_named(tfckpt, t5, folder):
    t5.flip("model.ckpt-1.data-00000-of-00002")
    assert "SelfAttention/k in " in tfckpt("export", t5, folder, FORMAT).err
    assert "config.json" not in folder.names()


def test_a_plain_safetensors_export_of_a_t5_says_that_it_is_not_for_transformers(tfckpt, t5):
    result = tfckpt("export", t5, f"{t5}/model.safetensors")
    assert (result.status, "--format huggingface" in result.err) == (0, True)


@pytest.mark.parametrize("flag", ["--format=onnx", "--vocabulary=bytes", "--dtype=int8"])
def test_a_flag_that_cannot_work_is_refused(tfckpt, t5, folder, flag):
    assert (tfckpt("export", t5, folder, flag).status, folder.names()) == (2, [])


@pytest.mark.parametrize("absent", ["torch", "gin.config_parser", "numpy"])
def test_it_needs_only_numpy_and_gin(t5, folder, absent):
    program = (
        f"import sys; sys.modules.update(dict.fromkeys(['tensorflow', '{absent}'])); "
        "from tfckpt_hooks.cli.main import main; main()"
    )
    command = [sys.executable, "-c", program, "export", t5.url, folder.url, FORMAT]
    root = os.path.join(os.path.dirname(__file__), "../..")  # It has a folder named gin.
    result = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert (result.returncode == 0) == (absent == "torch")
    assert ("pip install numpy gin-config" in result.stderr) == (absent != "torch")
