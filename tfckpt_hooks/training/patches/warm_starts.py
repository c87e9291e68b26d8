"""Notes what `init_from_checkpoint` and `warm_start` load, while a graph is being built."""

from __future__ import annotations

import contextlib
import os
import re
import weakref
from typing import Any, Callable, Mapping, MutableMapping

import tensorflow.compat.v1 as tf

from tfckpt_hooks.formats.tensors import OBJECT_GRAPH, is_optimizer_state
from tfckpt_hooks.policy.fit import Variable, WarmStart
from tfckpt_hooks.training.patches import running_calls
from tfckpt_hooks.training.patches.global_patches import handling

_BOOKKEEPING = re.compile(f"(^|/)global_step$|^save_counter/|^{OBJECT_GRAPH}$")


class WarmStartRecorder:
    """Keeps each graph's warm starts. It reads nothing by itself.

    `explain(model, start)` may raise a better error for a call that TensorFlow has refused.
    """

    def __init__(self, explain: Callable[[Mapping[str, Variable], WarmStart], None]) -> None:
        self._explain = explain
        self._starts: MutableMapping[Any, dict[str, WarmStart]] = weakref.WeakKeyDictionary()
        self._remapped: set[str] = set()

    def recording(self) -> contextlib.AbstractContextManager[None]:
        self._remapped.clear()
        return handling(
            _init_from_checkpoint=self._init_from_checkpoint,
            _get_grouped_variables=self._choose_variables,
            _warm_start_var_with_vocab=self._remap,
        )

    def take(self) -> list[WarmStart]:
        """Returns the default graph's warm starts, once."""
        return list(self._starts.pop(tf.get_default_graph(), {}).values())

    def model(self) -> dict[str, Variable]:
        """Returns the default graph's variables. Of mesh's, only the masters are global."""
        trainable = set(map(_name_of, tf.trainable_variables()))
        variables = {_name_of(one): one for one in tf.global_variables()}
        return {
            name: Variable(
                None if name in self._remapped else _shape_of(one),
                one.dtype.base_dtype.name,
                _is_weight(name, variables),
                name in trainable,
            )
            for name, one in variables.items()
        }

    def _note(self, path: Any, stored: Mapping[str, Variable], loads: Mapping[str, str]) -> None:
        starts, path = self._starts.setdefault(tf.get_default_graph(), {}), os.fsdecode(path)
        old = starts.get(path) or WarmStart(path, {}, {}, _mesh_filter())
        starts[path] = old._replace(stored=stored or old.stored, loads={**old.loads, **loads})

    def _init_from_checkpoint(self, stock: Any, path: Any, assignments: Any) -> None:
        stored: dict[str, Variable] = {}
        loads: dict[str, str] = {}

        def open_checkpoint(stock_open: Any, at: Any) -> Any:
            reader = stock_open(at)
            shapes, dtypes = reader.get_variable_to_shape_map(), reader.get_variable_to_dtype_map()
            for name, shape in shapes.items():
                stored[name] = Variable(tuple(shape), dtypes[name].name, _is_weight(name, shapes))
            return reader

        def load(stock_load: Any, variable: Any, file: Any, source: str, *args: Any) -> None:
            stock_load(variable, file, source, *args)
            loads[_name_of(variable)] = source

        try:
            with handling(load_checkpoint=open_checkpoint, _set_checkpoint_initializer=load):
                stock(path, assignments)
        except ValueError:
            if stored:  # TensorFlow names only the first difference.
                asked = {_name_of(to): source for source, to in dict(assignments).items()}
                self._explain(self.model(), WarmStart(str(path), stored, asked, _mesh_filter()))
            raise
        self._note(path, stored, loads)

    def _choose_variables(self, stock: Any, choice: Any) -> Any:
        """Notes a warm start, since one that chooses no variable makes no other call."""
        path = next(running_calls(None, "warm_start"), {}).get("ckpt_to_initialize_from")
        if path:
            self._note(path, {}, {})
        return stock(choice)

    def _remap(self, stock: Any, variable: Any, **options: Any) -> None:
        stock(variable, **options)
        name = _name_of(variable)
        self._remapped.add(name)
        self._note(options["prev_ckpt"], {}, {name: options["prev_tensor_name"] or name})


def _is_weight(name: str, names: Mapping[str, object]) -> bool:
    return not (_BOOKKEEPING.search(name) or is_optimizer_state(name, names))


def _mesh_filter() -> Callable[[str], bool]:
    """Returns which names mesh is trying to match. Any other caller gets just what it asks for."""
    mesh = next(running_calls(None, "my_model_fn"), {})
    if "restore_vars" not in mesh:
        return lambda name: False
    pattern = re.compile(mesh.get("init_variable_filter") or "")
    left_out = mesh["global_vars"] - mesh.get("filtered_global_vars", mesh["global_vars"])
    return lambda name: bool(pattern.search(name)) and name not in left_out


def _name_of(variable: Any) -> str:
    """Returns the name that it is saved under, given a variable, its parts or its name."""
    if isinstance(variable, list):
        variable = variable[0]
    part = getattr(variable, "_save_slice_info", None)
    return str(part.full_name if part else getattr(variable, "name", variable)).partition(":")[0]


def _shape_of(variable: Any) -> tuple[int, ...] | None:
    part = getattr(variable, "_save_slice_info", None)
    shape = tf.TensorShape(part.full_shape) if part else variable.shape
    return tuple(shape.as_list()) if shape.is_fully_defined() else None
