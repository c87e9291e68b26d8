"""Says how a checkpoint fits the graph, and stops a launch that it does not fit."""

from __future__ import annotations

from typing import Mapping, Sequence

import tensorflow.compat.v1 as tf

from tfckpt_hooks.errors import RetriesExhausted, SettingError, StoreError, escape
from tfckpt_hooks.events import logger
from tfckpt_hooks.formats import names
from tfckpt_hooks.formats.bundle import parse_slice_spec
from tfckpt_hooks.formats.tensors import OBJECT_GRAPH, list_tensors
from tfckpt_hooks.formats.wire import FormatError
from tfckpt_hooks.policy import fit
from tfckpt_hooks.policy.fit import Variable, WarmStart
from tfckpt_hooks.run.reader import RunReader
from tfckpt_hooks.storage.connection import Connection
from tfckpt_hooks.training.patches.restore_ops import Read, assigned_shape
from tfckpt_hooks.training.patches.warm_starts import WarmStartRecorder


def report_warm_starts(recorder: WarmStartRecorder, on_mismatch: str) -> None:
    """Logs how each checkpoint fits, and raises for a plain mistake unless told to "warn"."""
    starts = recorder.take()
    model = recorder.model() if starts else {}
    loaded = {name for start in starts for name in start.loads}
    for start in starts:
        require_loadable(model, start)
        found = fit.judge(model, start, loaded)
        logger.info("%s", found.summary)
        for warning in found.warnings:
            logger.warning("%s", warning)
        if found.mistake and on_mismatch == "stop":
            raise SettingError(
                f'{found.mistake} To go on as it is, set the listener\'s on_mismatch="warn".'
            )
        if found.mistake:
            logger.warning("%s", found.mistake)


def require_loadable(model: Mapping[str, Variable], start: WarmStart) -> None:
    """Refuses a warm start that TensorFlow would fail at, and names every difference."""
    loads = {name: source for name, source in start.loads.items() if name in model}
    found = fit.differences(model, start.stored, loads) if start.stored else []
    if found:
        raise SettingError(
            f"The warm start from {start.path} does not fit the model. {' '.join(found)} "
            f"{_twins_among(model, start.stored)}Change the model, or leave these out by "
            "vars_to_warm_start or by mesh's init_variable_filter."
        )


def require_fit(connection: Connection, path: str, reads: Sequence[Read]) -> None:
    """Raises the type of error that a resume would, and names every difference in it."""
    stored = _variables_in(connection, path)
    if not (stored and reads) or OBJECT_GRAPH in stored:
        return
    model = {read.name: _variable_of(read) for read in reads}
    found = fit.differences(model, stored, {name: name for name in model})
    dropped = stored.keys() - model.keys()
    if not found:
        if dropped:
            lacks = fit.by_pattern(dropped)
            logger.warning("The model lacks these of %s, and will not save them: %s.", path, lacks)
        return
    if dropped:
        found.append(f"Only the checkpoint has {fit.by_pattern(dropped)}.")
    message = (
        f"The model does not fit {path}. {' '.join(found)} {_twins_among(model, stored)}Train the "
        "model that saved it, or use another model_dir and warm start from this one."
    )
    is_missing = model.keys() - stored.keys()
    error = tf.errors.NotFoundError if is_missing else tf.errors.InvalidArgumentError
    # The cause tells a supervisor that another launch would fail too.
    raise error(None, None, escape(message)) from SettingError("The model has changed.")


def _twins_among(model: Mapping[str, Variable], stored: Mapping[str, Variable]) -> str:
    twins = fit.find_twins(model, stored, model, stored)
    return f"{fit.describe_twins(twins)} " if twins else ""


def _variables_in(connection: Connection, path: str) -> dict[str, Variable]:
    """Returns none if we cannot read the index, which leaves the judgement to TensorFlow."""
    folder, prefix = names.split_path(path)
    try:
        with connection.patient_store(folder) as store:
            info = store.stat(f"{prefix}.{names.INDEX}")
            tensors = list_tensors(RunReader(store).read_index(info)) if info else []
    except RetriesExhausted:
        raise
    except (FormatError, StoreError):
        return {}
    return {one.name: Variable(one.shape, tf.as_dtype(one.entry.dtype).name) for one in tensors}


def _variable_of(read: Read) -> Variable:
    shape = parse_slice_spec(read.slice_spec)[0] if read.slice_spec else assigned_shape(read)
    return Variable(shape, read.tensor.dtype.base_dtype.name)
