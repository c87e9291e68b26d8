"""Mesh's master variables: a copy of the weights that only a save or a restore writes to."""

from __future__ import annotations

from typing import Any, Iterable, Iterator

from tfckpt_hooks.training.patches.graph_edits import reach

_VARIABLES = ("VariableV2", "VarHandleOp")
_ASSIGNMENTS = ("Assign", "AssignVariableOp")
_PASSING_ON = ("Identity", "ReadVariableOp")
_ONLY_READING = (*_PASSING_ON, "IsVariableInitialized", "VarIsInitializedOp", "VariableShape")


class Masters:
    """What mesh's listeners assign to. Where a slice is its own master, that is nothing."""

    def __init__(self, mesh_listeners: Iterable[Any]) -> None:
        copying = reach((listener._op for listener in mesh_listeners), _awaited)
        self._variables = {op.inputs[0].op for op in copying if op.type in _ASSIGNMENTS}
        writers = (op for variable in self._variables for op in _writers(variable.outputs[0]))
        self._overwriting = {op.name for op in reach(writers, _dependants)}

    def include(self, tensor: Any) -> bool:
        """Tells whether `tensor` is a plain read of one."""
        op = variable_read_by(tensor)
        return op.type in _VARIABLES and op in self._variables

    def are_written_by(self, fetches: Any) -> bool:
        if not self._overwriting:
            return False
        if isinstance(fetches, (list, tuple, dict)):
            inner = fetches.values() if isinstance(fetches, dict) else fetches
            return any(map(self.are_written_by, inner))
        # The result of assigning to a resource variable is named for the variable.
        element = fetches._as_graph_element() if hasattr(fetches, "_as_graph_element") else fetches
        name = element if isinstance(element, str) else getattr(element, "name", "")
        return name.partition(":")[0] in self._overwriting


def variable_read_by(tensor: Any) -> Any:
    """Returns the variable's op, or some other op if `tensor` is no plain read."""
    op = tensor.op
    while op.type in _PASSING_ON:
        op = op.inputs[0].op
    return op


def may_change_shape(variable: Any) -> bool:
    """Tells whether an assignment, other than a restore, may give the variable's op a new shape."""
    if variable.type not in _VARIABLES:
        return False
    shape = [dimension.size for dimension in variable.get_attr("shape").dim]
    return any(
        (op.inputs[1].shape.rank is None or op.inputs[1].shape.as_list() != shape)
        and variable_read_by(op.inputs[1]).type != "RestoreV2"
        and not op.node_def.attr["validate_shape"].b
        for op in variable.outputs[0].consumers()
        if op.type in _ASSIGNMENTS and op.inputs[0].op is variable
    )


def _writers(variable: Any) -> Iterator[Any]:
    for op in variable.consumers():
        by_reference = any(argument.is_ref for argument in op.op_def.input_arg)
        if variable.op.type == "VarHandleOp" and op.type == "Identity":
            yield op  # It passes the handle on, to who knows what.
        elif op.type not in _ONLY_READING and (by_reference or variable.op.type == "VarHandleOp"):
            yield op


def _awaited(op: Any) -> Iterable[Any]:
    return () if op.type in _ASSIGNMENTS else op.control_inputs


def _dependants(op: Any) -> Iterable[Any]:
    return [*op._control_outputs, *(c for output in op.outputs for c in output.consumers())]
