"""Reads the bindings of a gin file as data. Nothing that it names is imported or run."""

from __future__ import annotations

import io
import itertools
import re
import tokenize
from typing import Any, Iterator, NamedTuple

from gin import config_parser

from tfckpt_hooks.formats.wire import FormatError

MAX_BYTES = 256 * 1024
MAX_NESTING = 32
MAX_VALUES = 100  # In a setting that is read, with its macros. Also adjacent strings anywhere.
# Any other module stays in a name, so that a user's own layer is not taken for mesh's.
_MESH_MODULES = re.compile(r"\b(mesh_tensorflow|transformer|transformer_layers|attention)\.")


class _Macro(NamedTuple):
    name: str


class _Names:
    """Stands in for gin's registry. A reference becomes text, such as "@SelfAttention"."""

    def configurable_reference(self, name: str, evaluate: bool) -> str:
        return "@" + _MESH_MODULES.sub("", name) + "()" * evaluate

    def macro(self, name: str) -> _Macro:
        return _Macro(name)


class Bindings:
    """A file's values, by names without their modules, such as "encoder/LayerStack.layers"."""

    def __init__(self, data: bytes) -> None:
        self._values: dict[str, Any] = {}
        if len(data) > MAX_BYTES:
            raise FormatError(f"it is over {MAX_BYTES // 1024} KiB")
        try:
            text = io.StringIO(data.decode("utf-8-sig"), newline=None).read() + "\n"
            _require_limits(text)
            for statement in config_parser.ConfigParser(text, _Names()):
                self._add(statement)
        except UnicodeDecodeError:
            raise FormatError("it is not UTF-8 text") from None
        except (SyntaxError, tokenize.TokenError, TypeError, ValueError) as error:
            raise FormatError(f"it cannot be parsed: {error}") from None

    def get(self, scope: str, name: str, default: Any = None) -> Any:
        """Returns what gin would give in that scope. Tuples come as lists."""
        value = self._values.get(f"{scope}/{name}", self._values.get(name, default))
        return self._expand(name, value, itertools.count(1))

    def _add(self, statement: Any) -> None:
        if isinstance(statement, config_parser.IncludeStatement):
            raise FormatError(f"it includes {statement.filename}, and no other file is read")
        if isinstance(statement, config_parser.BindingStatement):
            scope, name, argument, value, _ = statement
            name = f"{name.rpartition('.')[2]}.{argument}" if argument else name
            self._values[f"{scope}/{name}" if scope else name] = value

    def _expand(self, name: str, value: Any, counter: Iterator[int]) -> Any:
        if next(counter) > MAX_VALUES:
            raise FormatError(f"{name} expands to over {MAX_VALUES} values")
        if isinstance(value, _Macro):
            if value.name not in self._values:
                raise FormatError(f"{name} needs the macro %{value.name}, which is not set")
            return self._expand(name, self._values[value.name], counter)
        if isinstance(value, (list, tuple)):
            return [self._expand(name, item, counter) for item in value]
        return value


def _require_limits(text: str) -> None:
    """Refuses a text on which gin's parser would recurse deeply, or take quadratic time."""
    depth = strings = 0
    for token in tokenize.generate_tokens(io.StringIO(text).readline):
        depth += (token.string in ("(", "[", "{")) - (token.string in (")", "]", "}"))
        if token.type not in (tokenize.NL, tokenize.COMMENT):
            strings = strings + 1 if token.type == tokenize.STRING else 0
        if depth > MAX_NESTING or strings > MAX_VALUES:
            raise FormatError(
                f"line {token.start[0]} nests over {MAX_NESTING} brackets, or joins over "
                f"{MAX_VALUES} strings"
            )
