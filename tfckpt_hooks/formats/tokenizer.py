"""The files from which transformers makes a T5's tokenizer."""

from __future__ import annotations

import base64
import json
import math
import struct
from typing import Any, Sequence

from tfckpt_hooks.formats.wire import FormatError, read_fields

MAX_BYTES = 32 * 2**20
BYTE_ROWS = 384  # 3 special ids and 256 bytes, which mesh rounds up.
CONFIG = "tokenizer_config.json"
_UNKNOWN, _CONTROL, _BYTE = 2, 3, 6  # Kinds of piece.
_UNIGRAM, _BPE, _WORD = 1, 2, 3  # Kinds of model.
_SPACE = "\u2581"


def of_bytes(rows: int) -> dict[str, bytes]:
    """Returns the files for ByT5, by name."""
    if rows != BYTE_ROWS:
        raise FormatError(f"bytes take {BYTE_ROWS} rows, and the embedding has {rows:,}")
    return {CONFIG: _dump({"tokenizer_class": "ByT5Tokenizer"})}


def of_sentencepiece(
    data: bytes, rows: int, divisor: int, extra_ids: Sequence[int]
) -> dict[str, bytes]:
    """Returns the files for a SentencePiece model, with the first of `extra_ids` that fits.

    With tokenizer.json among them, transformers needs neither sentencepiece nor protobuf.
    """
    vocab, kinds, trainer, normalizer = _parse(data)
    kind = trainer.get(3, _UNIGRAM)
    if kinds[:3] != [_CONTROL, _CONTROL, _UNKNOWN]:
        raise FormatError("its ids 0, 1 and 2 are not padding, the end and unknown, as T5's are")
    if kind == _BPE or trainer.get(24):
        raise FormatError("it uses BPE, or spaces as suffixes, which T5's tokenizer does not")
    if any("<extra_id_0>" in piece for piece, _ in vocab):
        extra_ids = [0]
    fitting = [n for n in extra_ids if math.ceil((len(vocab) + n) / divisor) * divisor == rows]
    if not fitting:
        raise FormatError(
            f"its {len(vocab):,} pieces, with {' or '.join(map(str, extra_ids))} extra ids and "
            f"rounded up to a multiple of {divisor}, do not make the embedding's {rows:,} rows"
        )
    sentinels = [f"<extra_id_{number}>" for number in range(fitting[0])]
    special = [0, 1, 2, *range(len(vocab), len(vocab) + len(sentinels))]
    vocab += [(sentinel, 0.0) for sentinel in reversed(sentinels)]
    pad, end, unknown = (piece for piece, _ in vocab[:3])
    has_bytes, has_prefix, squeezes = _BYTE in kinds, normalizer.get(3, 1), normalizer.get(4, 1)
    charsmap = base64.b64encode(normalizer.get(2) or b"").decode()
    normalizers = [
        (charsmap, _step("Precompiled", precompiled_charsmap=charsmap)),
        (squeezes, _step("Strip", strip_left=True, strip_right=True)),
        (squeezes, _step("Replace", pattern={"Regex": " {2,}"}, content=" ")),
        (has_prefix, _step("Prepend", prepend=_SPACE)),
        (True, _step("Replace", pattern={"String": " "}, content=_SPACE)),
    ]
    decoders = [
        _step("Replace", pattern={"String": _SPACE}, content=" "),
        _step("ByteFallback"),
        _step("Fuse"),
        _step("Strip", content=" ", start=has_prefix, stop=0),
    ]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": n, "content": vocab[n][0], "special": True, **flags} for n in special
        ],
        "normalizer": _step("Sequence", normalizers=[step for used, step in normalizers if used]),
        "post_processor": _appending(end),
        "decoder": _step("Sequence", decoders=decoders),
        "model": _step("Unigram", unk_id=2, byte_fallback=has_bytes, vocab=vocab),
    }
    if kind == _WORD:
        ids = {piece: number for number, (piece, _) in enumerate(vocab)}
        tokenizer["model"] = _step("WordLevel", unk_token=unknown, vocab=ids)
        tokenizer["pre_tokenizer"] = _step(
            "Split", pattern={"String": _SPACE}, behavior="MergedWithNext", invert=False
        )
    # T5Tokenizer takes little but the pieces from tokenizer.json, and assumes the rest.
    is_usual = kind == _UNIGRAM and has_prefix and squeezes and trainer.get(22, 1) and not has_bytes
    config = {
        "tokenizer_class": "T5Tokenizer" if is_usual else "PreTrainedTokenizerFast",
        "pad_token": pad,
        "eos_token": end,
        "unk_token": unknown,
        "extra_ids": len(sentinels),
        "additional_special_tokens": sentinels,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    return {"spiece.model": data, "tokenizer.json": _dump(tokenizer), CONFIG: _dump(config)}


def _parse(
    data: bytes,
) -> tuple[list[tuple[str, float]], list[int], dict[int, Any], dict[int, Any]]:
    """Returns the pieces with scores, their kinds, and the trainer's and normalizer's fields."""
    vocab, kinds, specs = [], [], {}
    try:
        for tag, _, message in read_fields(data):
            fields: dict[int, Any] = {key: text or n for key, n, text in read_fields(message)}
            if tag == 1:
                (score,) = struct.unpack("<f", struct.pack("<I", fields.get(2, 0)))
                vocab.append((str(fields[1], "utf-8"), score))
                kinds.append(fields.get(3, 1))
            else:
                specs[tag] = fields
        return vocab, kinds, specs[2], specs[3]
    except (ValueError, KeyError, TypeError, struct.error):
        raise FormatError("it is not a whole SentencePiece model") from None


def _appending(end: str) -> dict[str, Any]:
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    mark = {"SpecialToken": {"id": end, "type_id": 0}}
    return _step(
        "TemplateProcessing",
        single=[first, mark],
        pair=[first, mark, second, mark],
        special_tokens={end: {"id": end, "ids": [1], "tokens": [end]}},
    )


def _step(kind: str, **settings: Any) -> dict[str, Any]:
    return {"type": kind, **settings}


def _dump(value: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode() + b"\n"
