"""The `checkpoint` state file: a text CheckpointState, with our ledger in a comment.

The ledger lists the steps that are on their way out. It lives in this file so that one
compare-and-swap both unlists a step and records that it is ours to remove. TensorFlow skips
comments; if it rewrites the file the ledger is lost, and those steps merely stay.
"""

from __future__ import annotations

import codecs
import json
import math
import re
from typing import Iterator, NamedTuple

from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.formats.wire import FormatError

MAX_STATE_BYTES = 8 * 2**20
_MAX_FIELDS = 250_000  # Comments count. A listed step takes two.
_MAX_LEDGER_SIZE = 2 * 2**20
_LEDGER_FORMAT = 1
_LEDGER = "# tfckpt: "
_MIN_PADDED_SIZE = 4096

_FIELD = re.compile(
    r"(\w{1,64})\s*:\s*"
    r"""(?:"((?:[^"\\\n]|\\.){0,4096})"|'((?:[^'\\\n]|\\.){0,4096})'|([\w.+-]{1,64}))"""
    r"[ \t]*[,;]?\s*|(#[^\n]*)\s*|\s+"
)
_ESCAPE = re.compile(rb"\\(?:([0-7]{1,3})|x([0-9a-fA-F]{1,2})|(.))")
_LETTER_ESCAPES = {
    b"a": b"\a",
    b"b": b"\b",
    b"f": b"\f",
    b"n": b"\n",
    b"r": b"\r",
    b"t": b"\t",
    b"v": b"\v",
}


class State(NamedTuple):
    latest: str
    paths: tuple[str, ...] = ()
    timestamps: tuple[float, ...] = ()  # One for each path, or none.
    last_preserved: float | None = None
    retiring: tuple[tuple[str, float], ...] = ()  # (prefix, when it was unlisted): to delete.
    discarding: tuple[str, ...] = ()  # Prefixes that an operator rolled back: to set aside.
    keep_through: int = -1  # Steps up to here were listed by a rebuild, and are never deleted.


def parse_state(data: bytes) -> State:
    """Reads what TensorFlow reads, and also a file that an editor saved with a byte-order mark."""
    check_state_size(len(data))
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return _parse(data.decode("utf-16" if utf16 else "utf-8-sig"))
    except FormatError:
        raise
    except ValueError as error:
        raise FormatError("it holds a value that is not valid text or a number") from error


def check_state_size(size: int) -> None:
    if size > MAX_STATE_BYTES:
        raise FormatError(f"at {size:,} bytes it is over the limit of {MAX_STATE_BYTES >> 20} MiB")


def serialize_state(state: State) -> bytes:
    """Pads to a power of two. TensorFlow caches the size for 5 s, and misreads on a change."""
    lines = [f"model_checkpoint_path: {_quote(state.latest)}"]
    lines += [f"all_model_checkpoint_paths: {_quote(path)}" for path in state.paths]
    lines += [f"all_model_checkpoint_timestamps: {time!r}" for time in state.timestamps]
    if state.last_preserved is not None:
        lines.append(f"last_preserved_timestamp: {state.last_preserved!r}")
    ledger = {
        "format": _LEDGER_FORMAT,
        "retiring": state.retiring,
        "discarding": state.discarding,
        "keep_through": state.keep_through,
    }
    text = "\n".join([*lines, _LEDGER + json.dumps(ledger)]).encode()
    return text.ljust(max(_MIN_PADDED_SIZE, 1 << len(text).bit_length()) - 1) + b"\n"


def _parse(text: str) -> State:
    state = State("")
    paths, timestamps, ledger = [], [], ""
    for name, value, quoted in _fields(text):
        if name == "model_checkpoint_path" and quoted:
            state = state._replace(latest=value)
        elif name == "all_model_checkpoint_paths" and quoted:
            paths.append(value)
        elif name == "all_model_checkpoint_timestamps" and not quoted:
            timestamps.append(_time(value))
        elif name == "last_preserved_timestamp" and not quoted:
            state = state._replace(last_preserved=_time(value))
        elif name == _LEDGER:
            ledger = value.rstrip()
        else:
            raise FormatError(f"it has an unknown or malformed field, {name[:40]!r}")
    state = _with_ledger(state, ledger)
    if not state.latest:
        raise FormatError("it names no checkpoint")
    matched = len(timestamps) == len(paths)
    return state._replace(paths=tuple(paths), timestamps=tuple(timestamps) if matched else ())


def _fields(text: str) -> Iterator[tuple[str, str, bool]]:
    """Yields (name, value, whether it was quoted)."""
    at = count = 0
    while at < len(text):
        count += 1
        if count > _MAX_FIELDS:
            raise FormatError(f"it is over the limit of {_MAX_FIELDS:,} lines")
        match = _FIELD.match(text, at)
        if not match:
            line = text.count("\n", 0, at) + 1
            raise FormatError(f"line {line} is cut short or garbled")
        at = match.end()
        name, double, single, bare, comment = match.groups()
        if bare:
            yield name, bare, False
        elif name:
            yield name, _unescape(double or single or ""), True
        elif comment and comment.startswith(_LEDGER):
            yield _LEDGER, comment[len(_LEDGER) :], False


def _with_ledger(state: State, text: str) -> State:
    if len(text) > _MAX_LEDGER_SIZE:  # Parsed JSON can take thirty times its size.
        return state
    try:
        ledger = json.loads(text, parse_int=_whole_number)
        if ledger["format"] > _LEDGER_FORMAT:
            raise CheckpointError(
                "The state file was written by a newer tfckpt-hooks. Upgrade the package."
            )
        return state._replace(
            retiring=tuple((str(prefix), _time(since)) for prefix, since in ledger["retiring"]),
            discarding=tuple(map(str, ledger["discarding"])),
            keep_through=_whole_number(str(ledger["keep_through"])),
        )
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
        return state  # A damaged ledger orders nothing, which is the safe reading.


def _whole_number(text: str) -> int:
    if len(text) > 20:  # int() takes quadratic time.
        raise ValueError(text)
    return int(text)


def _time(value: str) -> float:
    if not math.isfinite(float(value)):
        raise ValueError(value)
    return float(value)


def _unescape(text: str) -> str:
    def byte(match: re.Match[bytes]) -> bytes:
        octal, hexadecimal, letter = match.groups()
        if letter:
            return _LETTER_ESCAPES.get(letter, letter)
        return bytes([int(octal, 8) if octal else int(hexadecimal, 16)])

    return _ESCAPE.sub(byte, text.encode()).decode()


def _quote(path: str) -> str:
    plain = (chr(b) if 32 <= b < 127 and b not in b"\"'\\" else f"\\{b:03o}" for b in path.encode())
    return f'"{"".join(plain)}"'
