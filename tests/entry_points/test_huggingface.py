"""Real mesh trains, and the current transformers judges the export."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.entry_points.launcher import PROGRAMS, ROOT
from tests.entry_points.tiny_t5 import MAIN, OLD_T5, OURS, TINY, bind, needs_t5, t5
from tfckpt_hooks import open_run
from tfckpt_hooks.operations.export import Export
from tfckpt_hooks.operations.tensors import Selection
from tfckpt_hooks.storage.location import parse_location
from tfckpt_hooks.testing import Fault, FaultPlan

JUDGE = ROOT / ".venvs/transformers/bin/python"
WALK = ROOT / "examples/t5_small"
pytestmark = [
    pytest.mark.full,
    pytest.mark.tensorflow,
    needs_t5,
    pytest.mark.skipif(OLD_T5, reason="that T5 has no vocabulary of bytes"),
    pytest.mark.skipif(not JUDGE.exists(), reason="run scripts/env transformers"),
]

TEXTS = [
    "one two six",
    "  The  bucket's\tcheckpoint, \ufb01ne! ",
    "na\u00efve \u65e5\u672c one",
    "",
]
SIZES = {"num_layers": 2, "d_model": 16, "d_ff": 40, "num_heads": 3, "d_kv": 8}
OLD_NORMS = {"LayerStack.norm_epsilon": 1e-6, "LayerStack.dropout_rate": 0.0}
V1_1 = {
    "DenseReluDense.activation": ["gelu", "linear"],
    "Unitransformer.shared_embedding_and_softmax_weights": False,
}
ODD = {
    "DenseReluDense.activation": ["swish", "linear"],
    "SelfAttention.relative_attention_num_buckets": 12,
    "sublayer_rms_norm.epsilon": 0.01,
    "get_variable_dtype.master_dtype": "float32",
}
SENTINELS = ",".join(f"\u2581<extra_id_{number}>" for number in range(100))
MULTILINGUAL = {"byte_fallback": True, "user_defined_symbols": SENTINELS, "vocab_size": 600}
# The gin bindings, how the vocabulary is trained, and its extra ids.
FAMILIES = {
    "t5-1.0": (OLD_NORMS, {}, 100),
    "t5-1.1": (V1_1, {}, 100),
    "mt5": ({**V1_1, **OLD_NORMS}, MULTILINGUAL, 0),
    "byt5": ({**V1_1, "encoder/make_layer_stack.num_layers": 3, "num_layers": 1}, None, 0),
    "odd": (ODD, {"model_type": "word"}, 0),
    "gelu": ({**V1_1, "DenseReluDense.activation": "gelu"}, {"add_dummy_prefix": False}, 100),
}


def judge(*arguments):
    return json.loads(subprocess.check_output([JUDGE, PROGRAMS / "judge.py", *arguments]))


def train_vocabulary(folder, options, pieces=0):
    from sentencepiece import sentencepiece_model_pb2

    options = {"vocab_size": 250, "pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1, **options}
    options.update(input=str(ROOT / "LICENSE"), model_prefix=str(folder / "words"))
    train = f"import sentencepiece as s; s.SentencePieceTrainer.train(**{options!r})"
    subprocess.run([sys.executable, "-c", train], check=True, capture_output=True)
    path = folder / "words.model"
    model = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())
    for number in range(len(model.pieces), pieces):
        model.pieces.add(piece=f"#{number}#", score=-20)
    path.write_bytes(model.SerializeToString())
    return str(path)


@pytest.fixture(autouse=True)
def in_the_emulator(emulator, monkeypatch):
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", emulator.environment()["STORAGE_EMULATOR_HOST"])


@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_gives_meshs_logits_and_ids(launcher, model_dir, tmp_path, family):
    bindings, options, extra_ids = FAMILIES[family]
    pieces = 250_100 if family == "mt5" else 0
    vocabulary = None if options is None else train_vocabulary(tmp_path, options, pieces)
    environment = {"VOCABULARY": vocabulary or "bytes", "EXTRA_IDS": str(extra_ids)}
    flags = [bind(*item) for item in {**SIZES, **bindings, "MIXTURE_NAME": "judged"}.items()]
    flags.append("--module_import=judged_task")
    if family == "byt5":  # For its slots.
        flags.append("--gin_param=utils.run.optimizer=@optimize.AdafactorOptimizer")
    files = ["--gin_file=models/t5.1.0.base.gin", TINY, OURS]
    launcher.run(*t5(model_dir, *files, *flags), cwd=PROGRAMS, environment=environment)
    texts = TEXTS
    if family == "odd":  # SentencePiece gives one id for a run of unknown words.
        texts = ["the  Work or", "the Works1 or"]
    elif family.startswith(("t5", "mt5")):
        texts = [*TEXTS, "the <extra_id_0> of <extra_id_99>"]
    answers, out = tmp_path / "answers.npz", tmp_path / "out"
    launcher.run(PROGRAMS / "mesh_answers.py", model_dir, answers, *texts, environment=environment)

    with open_run(model_dir) as run:
        if family == "t5-1.1":
            everything = Selection((), (), True)
            export = Export(run._public(), everything, None, "huggingface", vocabulary, None, 9000)
            export.write(parse_location(out), None, False)
            assert len(list(out.glob("model-*.safetensors"))) > 3
        else:
            run.export(out, format="huggingface", vocabulary=vocabulary)
    report = judge(out, answers)
    print(report)
    assert report["faults"] == []
    assert report["model"] == f"{'MT5' if pieces else 'T5'}ForConditionalGeneration"
    assert report["error"] < 1e-4
    assert report["ids"] == report["mesh_ids"]
    assert report["decoded"] == "one two" or family == "odd"


@pytest.mark.needs_index
@pytest.mark.timeout(1500)
def test_t5_small_learns_through_an_outage_and_tells_transformers(
    launcher, emulator, model_dir, tmp_path
):
    download = (
        "from huggingface_hub import snapshot_download as get; "
        "print(get('google-t5/t5-small', allow_patterns=['*.json', '*.safetensors', '*.model']))"
    )
    hub = Path(subprocess.check_output([JUDGE, "-c", download], text=True).strip())
    start, vocabulary = tmp_path / "start/model.ckpt-0", hub / "spiece.model"
    launcher.run(WALK / "to_mesh.py", hub / "model.safetensors", start)

    command = [
        *MAIN,
        f"--model_dir={model_dir}",
        "--module_import=lesson_task",
        f"--gin_file={WALK / 'lesson.gin'}",
        OURS,
        bind("utils.run.init_checkpoint", str(start)),
        bind("RetryPolicy.max_delay", "0.5s"),
    ]
    emulator.set_faults(FaultPlan(Fault("error", name=r"ckpt-[1-9]")))
    with launcher.running(command, cwd=WALK, environment={"VOCABULARY": str(vocabulary)}) as job:
        job.wait_for("step, tf_loss")
        emulator.set_faults(FaultPlan(Fault("error")))
        job.wait_for("step 30 staged")
        assert not emulator.names(f"{model_dir}/model.ckpt-15")
        emulator.set_faults(None)
        assert job.wait() == 0

    out = tmp_path / "out"
    export = ["export", model_dir, out, "--format=huggingface", f"--vocabulary={vocabulary}"]
    subprocess.run(
        [sys.executable, "-m", "tfckpt_hooks.cli", *export, "--dtype=float32"], check=True
    )
    asked = [
        "question: What does the bucket keep?",
        "question: Who watches the job?",
        "translate English to German: The house is wonderful.",
    ]
    taught = ["every step of the purple run", "nobody but a sleepy heron"]
    assert not set(taught) & set(judge(hub, *asked)["texts"])
    report = judge(out, *asked)
    assert (report["faults"], report["texts"]) == ([], [*taught, "Das Haus ist wunderbar."])
