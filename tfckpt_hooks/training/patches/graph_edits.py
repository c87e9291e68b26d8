"""Walks a TensorFlow graph, and rewires it."""

from __future__ import annotations

from typing import Any, Callable, Iterable


def reach(start: Iterable[Any], neighbours: Callable[[Any], Iterable[Any]]) -> set[Any]:
    """Returns the ops in `start`, and all that their `neighbours` lead to."""
    unvisited, seen = list(start), set()
    while unvisited:
        op = unvisited.pop()
        if op not in seen:
            seen.add(op)
            unvisited += neighbours(op)
    return seen


def needed_by(ops: Iterable[Any]) -> set[Any]:
    """Returns every op that running these would run."""
    return reach(ops, lambda op: [*op.control_inputs, *(tensor.op for tensor in op.inputs)])


def move_consumers(old: Any, new: Any, consumers: Iterable[Any]) -> None:
    """Has those ops take the tensor `new` wherever they took `old`."""
    for op in consumers:
        for position, tensor in enumerate(op.inputs):
            if tensor is old:
                op._update_input(position, new)


def functions_of(graph: Any) -> dict[str, Any]:
    return {
        name: getattr(function, "cached_definition", None) or function.definition
        for name, function in graph._functions.items()
    }


def op_types_in_functions(graph: Any) -> set[str]:
    return {node.op for body in functions_of(graph).values() for node in body.node_def}
