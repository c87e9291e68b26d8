"""Tidies up after a model_dir that was typed with two slashes at its end.

TensorFlow cannot find even its own saves there, so the run is kept without them. But in a bucket
TensorFlow and T5 have by then written a few objects under the name as typed, and on meeting one of
those the glob of TensorFlow 2.2 loops for ever.
"""

from __future__ import annotations

import os

from tfckpt_hooks.errors import SettingError
from tfckpt_hooks.events import logger
from tfckpt_hooks.formats import names
from tfckpt_hooks.publish.background import BackgroundPublisher
from tfckpt_hooks.storage.location import Location


def has_doubled_slash(model_dir: str | os.PathLike[str]) -> bool:
    return os.fspath(model_dir).endswith("//")


def clear_doubled_slash(location: Location, background: BackgroundPublisher) -> None:
    reader, publisher = background.reader, background.publisher
    strays = list(reader.objects("/")) if location.bucket else []
    if any(info.name.endswith(f".{names.INDEX}") for info in strays):
        raise SettingError(
            f"{reader.url('/')} holds checkpoints, which TensorFlow cannot restore from a "
            f"folder that ends in //. Move them to {location}, and train there."
        )
    moved = (
        f" What was written there is in {publisher.set_aside(strays, 'slash')}." if strays else ""
    )
    logger.warning(
        "TensorFlow cannot read a folder that ends in //, so this run is in %s.%s",
        location,
        moved,
    )
