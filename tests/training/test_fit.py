"""How a checkpoint fits an Estimator's graph, at a warm start and at a resume."""

import pytest
import tensorflow.compat.v1 as tf

from tests.training.support import Listener, counter_model, estimator, input_fn, train
from tfckpt_hooks import attach
from tfckpt_hooks.errors import SettingError

pytestmark = pytest.mark.tensorflow
Settings = tf.estimator.WarmStartSettings


def model_with(*names, shape=(4, 2), then=lambda: None, **options):
    """Besides `w0` and `w1`."""

    def extra():
        for name in names:
            tf.get_variable(name, shape, **options)
        then()

    return counter_model(extra=extra)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("source"))
    model_fn = model_with("layer_0/a", "layer_1/a", "layer_0/a/Adam", "head")
    estimator(folder, model_fn).train(input_fn, max_steps=1)
    return folder


def warnings(log):
    ours = (record for record in log.records if record.name.startswith("tfckpt_hooks"))
    return [record.getMessage() for record in ours if record.levelname == "WARNING"]


def test_a_filter_and_a_new_head_are_told_of_once(source, folder, log):
    model_fn = model_with("layer_0/b", "layer_1/b", "new_head")
    model = estimator(folder, model_fn, warm_start_from=Settings(source, "w"))
    attach(model, Listener())
    model.train(input_fn, max_steps=1)
    model.train(input_fn, max_steps=2)
    assert log.text.count(f"Warm start from {source}: loaded 2 of 5 trainable weights.") == 1
    assert warnings(log) == [
        "3 of the model's weights are left fresh: layer_*/b (2), new_head.",
        "3 of the checkpoint's weights are left unused: head, layer_*/a (2).",
    ]


@pytest.mark.every_stack
def test_parts_other_names_and_a_vocabulary_count_as_loaded(source, folder, tmp_path, log):
    (tmp_path / "words").write_text("a\nb\nc\nd\n")
    (tmp_path / "more").write_text("a\nb\nc\nd\ne\n")
    words = tf.estimator.VocabInfo(str(tmp_path / "more"), 5, 0, str(tmp_path / "words"))
    model_fn = model_with(
        "layer_0/a",
        "layer_1/b",
        partitioner=tf.fixed_size_partitioner(2),
        then=lambda: tf.get_variable("head", [5, 2]),
    )
    start = Settings(source, ".*", {"head": words}, {"layer_1/b": "layer_1/a"})
    train(estimator(folder, model_fn, warm_start_from=start), Listener(), 1)
    assert "loaded 5 of 5" in log.text
    assert warnings(log) == []


def test_a_map_of_scopes_is_the_users_choice(source, folder, log):
    def load():
        tf.train.init_from_checkpoint(source, {"layer_0/": "tower/"})

    train(estimator(folder, model_with("tower/a", "layer_1/b", then=load)), Listener(), 1)
    assert "loaded 1 of 4" in log.text


def test_a_start_that_loads_nothing_saves_nothing_unless_told_to(source, bucket_dir, emulator, log):
    model = estimator(bucket_dir, warm_start_from=Settings(source, "typo"))
    with pytest.raises(SettingError, match=r'matches none.*on_mismatch="warn"'):
        train(model, Listener(), 1)
    assert not emulator.names(bucket_dir)
    assert train(model, Listener(on_mismatch="warn"), 1) == [1]
    assert "matches none" in warnings(log)[-1]
    assert train(model, Listener(), 2) == [2]


@pytest.mark.parametrize(
    ("model_fn", "words"),
    [
        (model_with("layer_0/b", "layer_1/b"), r"0/b not found.*1/b not found.*spells layer_\*/a"),
        (model_with("head", "layer_0/a", shape=[3]), r"head is \(3,\).*layer_0/a is \(3,\)"),
        (model_with("head", dtype=tf.float64), "head is float64 in the model but float32"),
    ],
    ids=["names", "shapes", "dtypes"],
)
def test_a_start_that_tensorflow_refuses_names_every_difference(source, folder, model_fn, words):
    with pytest.raises(SettingError, match=words):
        train(estimator(folder, model_fn, warm_start_from=source), Listener(), 1)


def test_a_resume_tells_what_only_the_checkpoint_has(folder, log):
    train(estimator(folder, model_with("a1", "a2")), Listener(), 1)
    with pytest.raises(
        tf.errors.NotFoundError, match=r"Key b not.*checkpoint has a\* \(2\)"
    ) as bad:
        train(estimator(folder, model_with("b")), Listener(), 2)
    assert isinstance(bad.value.__cause__, SettingError)
    assert train(estimator(folder, model_with("a1")), Listener(), 2) == [2]
    assert any(line.endswith("will not save them: a2.") for line in warnings(log))
