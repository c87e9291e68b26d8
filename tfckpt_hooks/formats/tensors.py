"""An index's entries as the tensors that a user knows: with shapes, and slices joined."""

from __future__ import annotations

import collections
import functools
import itertools
import math
import re
from typing import Callable, Container, Iterator, NamedTuple, Tuple

from tfckpt_hooks.formats.bundle import parse_slice_spec
from tfckpt_hooks.formats.dtypes import DTYPES
from tfckpt_hooks.formats.index import Entry, Extents, Index, slice_key, tensor_name
from tfckpt_hooks.formats.wire import UnknownFormat, read_fields

OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"  # By it a tf.train.Checkpoint finds its variables.
_MAX_RANK = 254  # TensorFlow's own limit.
_MAX_CORNERS = 2**22
_OPTIMIZERS = (
    "Adadelta|Adafactor|Adagrad|AdagradDA|Adam|AdamW|Adamax|Ftrl|LAMB|LARS|Momentum|Nadam|"
    "ProximalAdagrad|RMSProp|RMSprop|SGD"
)
# These could be a weight's name too, so they count only after the name of one.
_SLOT_OF = re.compile(r"(.+?)(_slot_(m|v|vr|vc)|_momentum_v|/momentum)")
_OPTIMIZER_STATE = re.compile(
    rf"(^|/)beta[12]_power(_[0-9]+)?$|/\.OPTIMIZER_SLOT/|^optimizer/|^(training/)?({_OPTIMIZERS})/"
    rf"|./(adam_[mv]|({_OPTIMIZERS})(_[0-9]+)?)$"
)

_Geometry = Tuple[Tuple[int, ...], Extents, int]  # A shape, the whole of it, and its elements.


class Part(NamedTuple):
    """Stored bytes that hold a tensor, or one slice of it."""

    key: bytes
    entry: Entry
    extents: Extents


class Tensor(NamedTuple):
    key: bytes
    entry: Entry
    shape: tuple[int, ...]
    parts: tuple[Part, ...]

    @property
    def name(self) -> str:
        return tensor_name(self.key)

    @property
    def dtype(self) -> str:
        return DTYPES[self.entry.dtype].name

    @property
    def size(self) -> int:
        return sum(part.entry.size for part in self.parts)

    @property
    def is_joinable(self) -> bool:
        """Tells whether it is stored in one piece, or as slices that `runs` can join into one."""
        if not self.entry.slices:
            return True
        has_rows = self.entry.crc_covers_stored_bytes and len(self.shape) > 0
        return has_rows and _tile(self.shape, [part.extents for part in self.parts])

    def runs(self, part: Part, at: int, length: int) -> Iterator[tuple[int, int]]:
        """Yields where those bytes of `part` lie in the joined tensor, as (offset, length)."""
        shape, extents = self.shape, part.extents
        cut = max((axis for axis, size in enumerate(shape) if extents[axis][1] != size), default=0)
        item = self.size // math.prod(shape)
        strides = [item * math.prod(shape[axis + 1 :]) for axis in range(cut + 1)]
        run_bytes, end = extents[cut][1] * strides[cut], at + length
        while at < end:
            row, within = divmod(at, run_bytes)
            offset = extents[cut][0] * strides[cut] + within
            for axis in reversed(range(cut)):
                row, position = divmod(row, extents[axis][1])
                offset += (extents[axis][0] + position) * strides[axis]
            taken = min(run_bytes - within, end - at)
            yield offset, taken
            at += taken


def list_tensors(index: Index) -> list[Tensor]:
    """Returns the tensors in name order. Raises UnknownFormat if an entry does not add up."""
    geometry = functools.lru_cache(maxsize=None)(_geometry)  # A model has few different shapes.
    entries = sorted(item for item in index.entries.items() if not item[0].startswith(b"\0"))
    return [_tensor(index, key, entry, geometry) for key, entry in entries]


def find_extents(tensor: Tensor, slice_spec: str) -> Extents | None:
    """Returns what RestoreV2 is asked for, or None for a slice of a tensor of another shape."""
    shape, given = parse_slice_spec(slice_spec) if slice_spec else (tensor.shape, ())
    bounds = given or [(0, -1)] * len(shape)
    extents = tuple((at, n if n >= 0 else whole) for (at, n), whole in zip(bounds, shape))
    return extents if shape == tensor.shape else None


def is_optimizer_state(name: str, names: Container[str]) -> bool:
    """Tells a slot from a weight, by the names that TensorFlow, Keras, BERT and mesh give it."""
    slot = _SLOT_OF.fullmatch(name)
    return bool((slot and slot[1] in names) or _OPTIMIZER_STATE.search(name))


def _tensor(
    index: Index, key: bytes, entry: Entry, geometry: Callable[[bytes], _Geometry]
) -> Tensor:
    if entry.dtype not in DTYPES:
        raise UnknownFormat(f"{tensor_name(key)} has the unknown dtype {entry.dtype}")
    shape, whole, elements = geometry(entry.shape)
    width = DTYPES[entry.dtype].width
    if not entry.slices and (not width or entry.size == width * elements):
        return Tensor(key, entry, shape, (Part(key, entry, whole),))
    parts = tuple(_slice(index, key, shape, stored) for stored in entry.slices)

    def fits(part: Part) -> bool:
        own, lengths = part.entry, tuple(length for _, length in part.extents)
        agrees = (own.dtype, geometry(own.shape)[0], own.slices) == (entry.dtype, lengths, ())
        return agrees and (not width or own.size == width * math.prod(lengths))

    if not (parts and all(map(fits, parts))):
        raise UnknownFormat(f"what is stored of {tensor_name(key)} does not fit its shape")
    return Tensor(key, entry, shape, parts)


def _slice(index: Index, key: bytes, shape: tuple[int, ...], stored: bytes) -> Part:
    given = tuple((fields.get(1, 0), fields.get(2, -1)) for fields in _repeated(stored, 1))
    extents = tuple((at, n if n >= 0 else whole) for (at, n), whole in zip(given, shape))
    fits = all(at + n <= whole for (at, n), whole in zip(extents, shape))
    own = slice_key(key, given) if fits and len(given) == len(shape) else b""
    if own not in index.entries:
        raise UnknownFormat(f"a slice of {tensor_name(key)} is missing, or lies outside it")
    return Part(own, index.entries[own], extents)


def _tile(shape: tuple[int, ...], slices: list[Extents]) -> bool:
    """Tells whether the slices cover the shape with no gap or overlap.

    They do if their corners, counted with alternating signs, cancel down to those of the whole.
    """
    whole = tuple((0, length) for length in shape)
    cut = [axis for axis, span in enumerate(whole) if any(one[axis] != span for one in slices)]
    if len(slices) << len(cut) > _MAX_CORNERS:
        return False
    corners: collections.Counter[tuple[int, ...]] = collections.Counter()
    for sign, box in [(-1, whole), *((1, one) for one in slices)]:
        for ends in itertools.product((0, 1), repeat=len(cut)):
            corner = tuple(box[axis][0] + end * box[axis][1] for axis, end in zip(cut, ends))
            corners[corner] += sign * (-1) ** sum(ends)
    return not any(corners.values())


def _geometry(message: bytes) -> _Geometry:
    shape = tuple(fields.get(1, 0) for fields in _repeated(message, 2))
    return shape, tuple((0, length) for length in shape), math.prod(shape)


def _repeated(message: bytes, wanted: int) -> list[dict[int, int]]:
    """Returns the numbers in each dimension's message, by tag."""
    found = [value for tag, _, value in read_fields(message) if tag == wanted]
    if len(found) > _MAX_RANK:
        raise UnknownFormat(f"a tensor has over {_MAX_RANK} dimensions")
    return [{tag: number for tag, number, _ in read_fields(value)} for value in found]
