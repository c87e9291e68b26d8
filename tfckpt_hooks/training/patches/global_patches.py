"""The one place where a module or a class of TensorFlow, mesh or T5 is changed.

Jobs on several threads end in any order, so one that put a global back could remove another's
patch, or restore a dead one. Each global is therefore replaced once, by a dispatcher. That acts as
stock until a handler is registered under its name.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import threading
from typing import Any, Callable, Iterator

import tensorflow.compat.v1 as tf
from tensorflow.python.client import pywrap_tf_session
from tensorflow.python.summary.writer import writer
from tensorflow.python.training import checkpoint_utils, warm_starting_util

Handler = Callable[..., Any]  # It is given the stock function, and then the call's arguments.

_lock = threading.RLock()
_replaced: set[tuple[object, str]] = set()
_handlers: dict[str, tuple[tuple[Handler, threading.Thread | None], ...]] = {}


def install() -> None:
    """Replaces TensorFlow's globals. Later calls do nothing."""
    estimator = tf.estimator.Estimator
    _replace(estimator, "_train_model", "evaluate", "predict", "_export_all_saved_models")
    _replace(inspect.getmodule(estimator.train), "_load_global_step_from_checkpoint_dir")
    state_file = inspect.getmodule(tf.train.latest_checkpoint)
    _replace(state_file, "update_checkpoint_state_internal", "_GetCheckpointFilename")
    _replace(state_file, "checkpoint_exists_internal")
    _replace(checkpoint_utils, "_get_checkpoint_filename", "load_checkpoint")
    _replace(checkpoint_utils, "_init_from_checkpoint", "_set_checkpoint_initializer")
    _replace(warm_starting_util, "_get_grouped_variables", "_warm_start_var_with_vocab")
    _replace(writer, "EventFileWriter")
    _replace(pywrap_tf_session, "TF_GraphToGraphDef", "TF_GetBuffer")


def install_in_mesh(mesh_utils: Any) -> None:
    """Replaces the helpers of mesh, and those of T5 if it is loaded."""
    model: Any = sys.modules.get("t5.models.mtf_model")
    t5_utils: Any = sys.modules.get("t5.models.utils")
    _replace(mesh_utils, "get_estimator", "get_checkpoint_iterator", "eval_model")
    _replace(mesh_utils, "write_lines_to_file", "get_inputs_from_file")
    _replace(t5_utils, "get_checkpoints_iterator", "get_latest_checkpoint_from_dir")
    _replace(t5_utils, "write_lines_to_file")
    _replace(model, "_get_latest_checkpoint_from_dir")
    _replace(getattr(model, "MtfModel", None), "eval")
    # These are public, so they change only in the `tf` that those helpers see.
    for module in filter(None, [mesh_utils, t5_utils, model]):
        view: Any = _View(module.tf)
        view.io, view.gfile, view.train = _View(view.io), _View(view.gfile), _View(view.train)
        view.io.gfile = _View(view.io.gfile)
        _replace(view.io.gfile, "listdir")
        _replace(view.gfile, "Glob")
        _replace(view.train, "latest_checkpoint", "checkpoints_iterator", "checkpoint_exists")
        module.tf = view


def handle_always(**handlers: Handler) -> None:
    """Registers handlers that tell from each call whether it is ours. Repeats do nothing."""
    with _lock:
        for name, handler in handlers.items():
            _handlers.setdefault(name, ((handler, None),))


@contextlib.contextmanager
def handling(*, on_any_thread: bool = False, **handlers: Handler) -> Iterator[None]:
    """Registers handlers for this thread's calls. The last to be registered is called first."""
    thread = None if on_any_thread else threading.current_thread()
    entries = {name: (handler, thread) for name, handler in handlers.items()}
    with _lock:
        for name, entry in entries.items():
            _handlers[name] = (*_handlers.get(name, ()), entry)
    try:
        yield
    finally:
        with _lock:
            for name, entry in entries.items():
                _handlers[name] = tuple(other for other in _handlers[name] if other is not entry)


class _View:
    """Shows a module's names, and can be changed without changing the module."""

    def __init__(self, module: Any) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _replace(owner: Any, *names: str) -> None:
    """Puts a dispatcher in place of each of those names that this release has."""
    with _lock:
        for name in names:
            if hasattr(owner, name) and (owner, name) not in _replaced:
                _replaced.add((owner, name))
                setattr(owner, name, _dispatcher(name, getattr(owner, name)))


def _dispatcher(name: str, stock: Any) -> Any:
    @functools.wraps(stock, updated=())
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        call = stock
        for handler, thread in _handlers.get(name, ()):
            if thread in (None, threading.current_thread()):
                call = functools.partial(handler, call)
        return call(*args, **kwargs)

    return dispatch
