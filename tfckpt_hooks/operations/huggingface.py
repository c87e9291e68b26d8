"""Plans the folder from which transformers loads a T5, and refuses what has no equivalent."""

from __future__ import annotations

import json
import os
from typing import Any, Sequence

from tfckpt_hooks.errors import CheckpointError, SettingError
from tfckpt_hooks.events import logger
from tfckpt_hooks.formats import t5, tokenizer
from tfckpt_hooks.formats.gin_config import Bindings
from tfckpt_hooks.formats.tensors import Tensor
from tfckpt_hooks.formats.wire import FormatError
from tfckpt_hooks.operations import convert
from tfckpt_hooks.operations.convert import Conversion
from tfckpt_hooks.operations.push.source import OPERATIVE_CONFIG, read_config
from tfckpt_hooks.policy.units import some_of
from tfckpt_hooks.run.reader import RunReader
from tfckpt_hooks.storage.connection import Connection
from tfckpt_hooks.storage.location import parse_location

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
_BYTES = "bytes"


class Model:
    """A checkpoint's weights, checked against its run's gin file."""

    def __init__(self, reader: RunReader, weights: Sequence[Tensor], dtype: str | None) -> None:
        url, data = reader.url(OPERATIVE_CONFIG), read_config(reader)
        if data is None:
            raise CheckpointError(
                f"{url} is missing, and the weights alone do not tell the architecture. "
                "Copy it there from the run that trained them."
            )
        stored = {one.name: one for one in weights if one.name != "global_step"}
        shape = stored[t5.EMBEDDING].shape if t5.EMBEDDING in stored else ()
        try:
            self._gin = Bindings(data)
            self._config = t5.config_of(self._gin, shape[0] if shape else 0)
        except FormatError as error:
            raise CheckpointError(
                f"{url} gives no T5 for transformers: {error}. Mend the file if it is wrong. "
                "Without --format, the weights are exported as they are."
            ) from None
        self.conversions = _match(self._config, stored, dtype, url)

    def config(self) -> bytes:
        return _dump({**self._config, "dtype": self.conversions[0].target.dtype})

    def shards(self, most: int) -> tuple[dict[str, list[Conversion]], dict[str, bytes]]:
        """Returns the files of weights, and their index if there are several."""
        groups = convert.in_groups(self.conversions, lambda one: one.target.size, most)
        if len(groups) == 1:
            return {WEIGHTS: groups[0]}, {}
        shards = {
            f"model-{number:05}-of-{len(groups):05}.safetensors": group
            for number, group in enumerate(groups, 1)
        }
        homes = {one.target.name: name for name, group in shards.items() for one in group}
        size = sum(one.target.size for one in self.conversions)
        return shards, {INDEX: _dump({"metadata": {"total_size": size}, "weight_map": homes})}

    def tokenizer_files(
        self, connection: Connection, vocabulary: str | os.PathLike[str] | None
    ) -> dict[str, bytes]:
        config, rows = self._config, self._config["vocab_size"]
        is_byt5 = (rows, config["feed_forward_proj"]) == (
            tokenizer.BYTE_ROWS,
            "gated-gelu",
        ) and config["num_layers"] >= 3 * config["num_decoder_layers"]
        if vocabulary is None and not is_byt5:
            logger.warning(
                "No tokenizer is written, since a checkpoint has no vocabulary. To add it, run "
                "again with --vocabulary and the run's SentencePiece model, or `bytes` for a ByT5."
            )
            return {}
        if vocabulary is None:
            logger.info("This has ByT5's shape, so the tokenizer is for bytes. See --vocabulary.")
        try:
            if vocabulary is None or vocabulary == _BYTES:
                return tokenizer.of_bytes(rows)
            divisor = self._gin.get("encoder", "Unitransformer.vocab_divisor", 128)
            stated = self._gin.get("", "SentencePieceVocabulary.extra_ids", 100)
            if not (type(divisor) is type(stated) is int and divisor > 0 <= stated):
                raise FormatError(f"vocab_divisor or extra_ids in {OPERATIVE_CONFIG} is no count")
            data = _read_vocabulary(connection, vocabulary)
            return tokenizer.of_sentencepiece(data, rows, divisor, [*{stated: 0, 100: 0, 0: 0}])
        except FormatError as error:
            raise SettingError(
                f"The vocabulary {vocabulary} does not fit: {error}. Give the .model file that the "
                "run was trained with, or leave --vocabulary out."
            ) from None


def _match(
    config: dict[str, Any], stored: dict[str, Tensor], dtype: str | None, url: str
) -> list[Conversion]:
    """Finds each weight of the config. Every stored one must be among them."""
    unused, conversions, missing, unfit = dict(stored), [], [], []
    for weight in t5.weights_of(config):
        found = next((unused.pop(name) for name in weight.spellings if name in unused), None)
        if found is None:
            missing.append(weight.spellings[0])
        elif found.shape != weight.shape:
            unfit.append(f"{found.name} is {list(found.shape)} and not {list(weight.shape)}")
        elif found.dtype not in convert.CASTABLE or not found.is_joinable:
            unfit.append(f"{found.name} is not a whole tensor of floating-point numbers")
        else:
            conversions.append(convert.plan(found, dtype, weight.name, weight.is_transposed))
    problems = [
        (unfit, "{}."),
        (missing, "It lacks {}."),
        (list(unused), "transformers has no place for {}; only --exclude drops a weight."),
    ]
    if said := [text.format(some_of(names, 4)) for names, text in problems if names]:
        raise CheckpointError(
            f"The checkpoint is not the T5 that {url} describes. {' '.join(said)}"
        )
    return conversions


def _read_vocabulary(connection: Connection, vocabulary: str | os.PathLike[str]) -> bytes:
    folder, name = parse_location(vocabulary, "vocabulary").split()
    # T5's vocabularies are in a public bucket, which needs no credentials.
    with connection.patient_store(str(folder), public=True) as store:
        info = store.stat(name) if name else None
        if info is None:
            raise FormatError("there is no such file")
        if info.size > tokenizer.MAX_BYTES:
            raise FormatError(f"it is over {tokenizer.MAX_BYTES // 2**20} MiB")
        return store.read_all(info)


def _dump(value: Any) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"
