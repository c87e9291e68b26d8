"""The `checkpoint` state file: a text CheckpointState, with our ledger in a comment.

The ledger lists the steps that are on their way out. It lives in this file so that one
compare-and-swap both unlists a step and records that it is ours to remove. TensorFlow skips
comments; if it rewrites the file the ledger is lost, and those steps merely stay.
"""

from __future__ import annotations

import functools
import json
import math
from typing import Any, Container, NamedTuple

from tfckpt_hooks.formats import records
from tfckpt_hooks.formats.names import prefix_of
from tfckpt_hooks.formats.wire import FormatError, UnknownFormat

MAX_STATE_BYTES = 8 * 2**20
_MAX_LINES = 250_000  # Comments count. A listed step takes two.
_MAX_LEDGER_SIZE = 4 * 2**20
_LEDGER = "# tfckpt: "
_MIN_PADDED_SIZE = 4096
_PRESERVED = "last_preserved_timestamp"


class UnscheduledSave(NamedTuple):
    """Marks a save that was out of turn: timed, requested, or at SIGTERM."""

    after: int  # The last regular save's step, from which the next is counted.
    timed: bool = False


class State(NamedTuple):
    latest: str
    paths: tuple[str, ...] = ()
    timestamps: tuple[float, ...] = ()  # One for each path, or none.
    last_preserved: float | None = None
    retiring: tuple[tuple[str, float], ...] = ()  # (prefix, when it was unlisted): to delete.
    discarding: tuple[str, ...] = ()  # Prefixes that an operator rolled back: to set aside.
    keep_through: int = -1  # Steps up to here were listed by a rebuild, and are never deleted.
    unscheduled: tuple[tuple[str, UnscheduledSave], ...] = ()  # By prefix.

    @property
    def listed(self) -> set[str]:
        """The prefixes of the latest and of all that it lists."""
        return set(map(prefix_of, (self.latest, *self.paths)))

    def landed_at(self, time: float) -> State:
        """Starts the newest retirees' grace at `time`, since a write may take hours to land."""
        last = max((since for _, since in self.retiring), default=time)
        dated = ((p, max(since, time) if since == last else since) for p, since in self.retiring)
        return self._replace(retiring=tuple(dated))

    def without(self, prefixes: Container[str]) -> State:
        """Returns the state with those prefixes taken off its list."""
        staying = [n for n, path in enumerate(self.paths) if prefix_of(path) not in prefixes]
        return self._replace(
            paths=tuple(self.paths[n] for n in staying),
            timestamps=tuple(self.timestamps[n] for n in staying if self.timestamps),
        )


def parse_state(data: bytes) -> State:
    """Reads what TensorFlow reads, and also a file that an editor saved with a byte-order mark."""
    check_state_size(len(data))
    try:
        return _parse(data.decode(json.detect_encoding(data)))
    except FormatError:
        raise
    except ValueError as error:
        raise FormatError("it holds a value that is not valid text or a number") from error


def check_state_size(size: int) -> None:
    if size > MAX_STATE_BYTES:
        raise UnknownFormat(
            f"at {size:,} bytes it is over the limit of {MAX_STATE_BYTES >> 20} MiB"
        )


def serialize_state(state: State) -> bytes:
    """Returns the file, padded to a power of two, since TensorFlow caches its size for 5 s."""
    lines = [f"model_checkpoint_path: {_quote(state.latest)}"]
    lines += [f"all_model_checkpoint_paths: {_quote(path)}" for path in state.paths]
    lines += [f"all_model_checkpoint_timestamps: {time!r}" for time in state.timestamps]
    if state.last_preserved is not None:
        lines.append(f"last_preserved_timestamp: {state.last_preserved!r}")
    ledger = {
        "retiring": state.retiring,
        "discarding": state.discarding,
        "keep_through": state.keep_through,
        **({"extras": state.unscheduled} if state.unscheduled else {}),
    }
    text = "\n".join([*lines, _LEDGER + records.encode(**ledger).decode()]).encode()
    return text.ljust(max(_MIN_PADDED_SIZE, 1 << len(text).bit_length()) - 1) + b"\n"


def _parse(text: str) -> State:
    from google.protobuf import text_format  # TensorFlow's parser, and slow to import.

    if text.count("\n") > _MAX_LINES:
        raise UnknownFormat(f"it is over the limit of {_MAX_LINES:,} lines")
    lines = [line.strip() for line in text.split("\n")]
    ledger = next((line for line in reversed(lines) if line.startswith(_LEDGER)), "")
    try:
        message = text_format.MergeLines(lines, _message_class()())
    except text_format.ParseError as error:
        where = f"line {error.GetLine()}" if error.GetLine() else "it"
        raise FormatError(f"{where} is cut short or garbled") from None
    paths = tuple(message.all_model_checkpoint_paths)
    times = tuple(message.all_model_checkpoint_timestamps)
    preserved = message.last_preserved_timestamp
    state = State(
        message.model_checkpoint_path,
        paths,
        times if len(times) == len(paths) and all(map(math.isfinite, times)) else (),
        preserved if message.HasField(_PRESERVED) and math.isfinite(preserved) else None,
    )
    data, build = ledger[len(_LEDGER) :].encode(), functools.partial(_with_ledger, state)
    # A damaged ledger orders nothing, which is the safe reading.
    state = records.decode(data, build, "The state file", _MAX_LEDGER_SIZE) or state
    if not state.latest:
        raise FormatError("it names no checkpoint")
    return state


@functools.lru_cache(maxsize=None)
def _message_class() -> Any:
    """Builds TensorFlow's CheckpointState message, without TensorFlow."""
    from google.protobuf import descriptor_pb2, message_factory

    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="tfckpt_state.proto", package="tfckpt")
    message = file.message_type.add(name="State")
    fields = [
        ("model_checkpoint_path", kinds.TYPE_STRING, kinds.LABEL_OPTIONAL),
        ("all_model_checkpoint_paths", kinds.TYPE_STRING, kinds.LABEL_REPEATED),
        ("all_model_checkpoint_timestamps", kinds.TYPE_DOUBLE, kinds.LABEL_REPEATED),
        (_PRESERVED, kinds.TYPE_DOUBLE, kinds.LABEL_OPTIONAL),
    ]
    for number, (name, kind, label) in enumerate(fields, 1):
        message.field.add(name=name, number=number, type=kind, label=label)
    return message_factory.GetMessages([file])["tfckpt.State"]


def _with_ledger(state: State, ledger: dict[str, Any]) -> State:
    return state._replace(
        retiring=tuple(
            (records.text(p), records.seconds(since)) for p, since in ledger["retiring"]
        ),
        discarding=tuple(map(records.text, ledger["discarding"])),
        keep_through=records.count(ledger["keep_through"], least=-1),
        unscheduled=tuple(
            (records.text(p), parse_unscheduled(save)) for p, save in ledger.get("extras", ())
        ),
    )


def parse_unscheduled(value: Any) -> UnscheduledSave:
    after, timed = value
    records.require(isinstance(timed, bool))
    return UnscheduledSave(records.count(after), timed)


def _quote(path: str) -> str:
    plain = (chr(b) if 32 <= b < 127 and b not in b"\"'\\" else f"\\{b:03o}" for b in path.encode())
    return f'"{"".join(plain)}"'
