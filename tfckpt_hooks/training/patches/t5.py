"""The helpers with which mesh and T5 find checkpoints, and read and write text, in eval and infer.

Their own logic stays. It is only shown other answers, or given a local file.
"""

from __future__ import annotations

import functools
import inspect
import os
import sys
import tempfile
from pathlib import Path
from typing import Any, Callable

from mesh_tensorflow.transformer import utils

from tfckpt_hooks.formats import names
from tfckpt_hooks.storage.store import Body
from tfckpt_hooks.training.patches import overriding
from tfckpt_hooks.training.patches.readers import opening_event_files
from tfckpt_hooks.training.readers.estimator import patient_event_files
from tfckpt_hooks.training.readers.event_writer import ScoringEventWriter
from tfckpt_hooks.training.readers.patient import PatientReader


def route_helpers(listener: Callable[[], Any]) -> None:
    """They act as before whenever `listener()` is None."""
    model, t5_utils = sys.modules.get("t5.models.mtf_model"), sys.modules.get("t5.models.utils")
    helpers: list[tuple[Any, str, Callable[..., Any]]] = [
        (utils, "get_checkpoint_iterator", functools.partial(_choose, utils)),
        (utils, "write_lines_to_file", _write_lines),
        (utils, "get_inputs_from_file", _read_lines),
        (utils, "eval_model", _evaluate),
        (t5_utils, "get_checkpoints_iterator", functools.partial(_choose_steps, t5_utils)),
        (t5_utils, "get_latest_checkpoint_from_dir", functools.partial(_choose, t5_utils)),
        (t5_utils, "write_lines_to_file", _write_lines),
        (model, "_get_latest_checkpoint_from_dir", functools.partial(_choose, model)),
        (getattr(model, "MtfModel", None), "eval", _evaluate),
    ]
    for owner, name, handle in helpers:
        if hasattr(owner, name):
            setattr(owner, name, _routed(getattr(owner, name), handle, listener))


def _routed(stock: Any, handle: Callable[..., Any], listener: Callable[[], Any]) -> Any:
    @functools.wraps(stock)
    def helper(*args: Any, **kwargs: Any) -> Any:
        ours = listener()
        if ours is None:
            return stock(*args, **kwargs)
        call = inspect.signature(stock).bind_partial(*args, **kwargs)  # Gin may give the rest.
        return handle(ours._reader, call.arguments, lambda: stock(*call.args, **call.kwargs))

    return helper


class _Overlay:
    """A module with some of its names replaced."""

    def __init__(self, module: Any, **replaced: Any) -> None:
        vars(self).update(replaced, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _choose(module: Any, reader: PatientReader, call: dict[str, Any], stock: Any) -> Any:
    """Stock takes any file with `model.ckpt-N` in its name for a checkpoint."""
    tf, whole = module.tf, functools.lru_cache(None)(reader.whole)

    def glob(pattern: str) -> list[str]:
        folder = os.path.dirname(pattern)
        return [os.path.join(folder, prefix) for prefix in whole(folder)]

    view = _Overlay(
        tf,
        io=_Overlay(tf.io, gfile=_Overlay(tf.io.gfile, listdir=whole)),
        gfile=_Overlay(tf.gfile, Glob=glob),
        train=_Overlay(
            tf.train,
            latest_checkpoint=reader.latest,
            checkpoints_iterator=reader.follow,
            checkpoint_exists=lambda path: path in glob(path),
        ),
    )
    with overriding(module, "tf", view):
        return stock()


def _choose_steps(module: Any, reader: PatientReader, call: dict[str, Any], stock: Any) -> Any:
    if call["checkpoint_steps"] is None and call["model_dir"]:  # Stock would look only later.
        return map(module.get_step_from_checkpoint_path, reader.follow(call["model_dir"]))
    return _choose(module, reader, call, stock)


def _write_lines(reader: PatientReader, call: dict[str, Any], stock: Any) -> None:
    url = os.fspath(call["filename"])
    if not url.startswith("gs://"):
        stock()
        return
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "lines")
        call["filename"] = str(path)
        stock()
        path.touch()  # With no lines TensorFlow makes no file, and an old one must not stay.
        reader.write(url, Body.of_file(path, 0, path.stat().st_size))


def _read_lines(reader: PatientReader, call: dict[str, Any], stock: Any) -> Any:
    path = os.fspath(call["input_filename"])
    with reader.local_copy(path, is_checkpoint=False) as call["input_filename"]:
        return stock()


def _evaluate(reader: PatientReader, call: dict[str, Any], stock: Any) -> Any:
    model_dir = call["self"]._model_dir if "self" in call else call["model_dir"]
    stem = _score_stem(call)

    def open_event_file(logdir: str, stock_file: Callable[[], Any]) -> ScoringEventWriter:
        def record(step: int, scores: dict[str, float]) -> None:
            named = {stem + tag: value for tag, value in scores.items()}
            reader.record_scores(model_dir, f"{names.DEFAULT_BASENAME}-{step}", named)

        return ScoringEventWriter(patient_event_files(reader)(logdir, stock_file), record)

    with opening_event_files(open_event_file):
        return stock()


def _score_stem(call: dict[str, Any]) -> str:
    """Returns what sets another split's scores apart, which have the validation's tags."""
    split = call.get("dataset_split") or call.get("split", "validation")
    suffix = call.get("eval_dir_suffix")
    name = f"{split}_eval" if suffix is None else f"{split}_eval_{suffix}"
    return "" if name == "validation_eval" else f"{name}/"
