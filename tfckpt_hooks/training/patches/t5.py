"""The helpers with which mesh and T5 find checkpoints, and read and write text, in eval and infer.

Their own logic stays. It is only shown other answers, or given a local file.
"""

from __future__ import annotations

import functools
import os
import tempfile
from pathlib import Path
from typing import Any, Callable

from tfckpt_hooks.formats import names
from tfckpt_hooks.storage.store import Body
from tfckpt_hooks.training.patches.global_patches import handle_always, handling
from tfckpt_hooks.training.patches.readers import Reading, opening_event_files, through_reader
from tfckpt_hooks.training.readers.estimator import patient_event_files
from tfckpt_hooks.training.readers.event_writer import ScoringEventWriter
from tfckpt_hooks.training.readers.patient import PatientReader


def route_helpers(find_listener: Callable[[], Any]) -> None:
    """Has the helpers go through the reader of `find_listener()`, unless that is None."""

    def find_reader(*args: Any) -> PatientReader | None:
        listener = find_listener()
        return listener._trainer.reader if listener else None

    readings: dict[str, Reading] = {
        "get_checkpoint_iterator": _choose,
        "get_checkpoints_iterator": _choose_steps,
        "get_latest_checkpoint_from_dir": _choose,
        "_get_latest_checkpoint_from_dir": _choose,
        "write_lines_to_file": _write_lines,
        "get_inputs_from_file": _read_lines,
        "eval_model": _evaluate,
        "eval": _evaluate,
    }
    handle_always(**{name: through_reader(read, find_reader) for name, read in readings.items()})


def _choose(reader: PatientReader, call: dict[str, Any], stock: Any) -> Any:
    """Shows a helper only whole checkpoints. It would take any `model.ckpt-N*` file for one."""
    whole = functools.lru_cache(None)(reader.whole)

    def glob(pattern: str) -> list[str]:
        folder = os.path.dirname(pattern)
        return [os.path.join(folder, prefix) for prefix in whole(folder)]

    with handling(
        listdir=lambda _, folder: whole(folder),
        Glob=lambda _, pattern: glob(pattern),
        latest_checkpoint=lambda _, folder: reader.latest(folder),
        checkpoints_iterator=lambda _, folder: reader.follow(folder),
        checkpoint_exists=lambda _, path: path in glob(path),
    ):
        return stock()


def _choose_steps(reader: PatientReader, call: dict[str, Any], stock: Any) -> Any:
    if call["checkpoint_steps"] is None and call["model_dir"]:  # Stock would look only later.
        return map(names.step_of, reader.follow(call["model_dir"]))
    return _choose(reader, call, stock)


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
