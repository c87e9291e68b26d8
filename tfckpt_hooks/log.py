"""The package's logger."""

import logging

logger = logging.getLogger("tfckpt_hooks")


def _name_the_package(record: logging.LogRecord) -> bool:
    """absl, which T5 logs through, tags a line with its file and not with its logger."""
    record.filename = f"{logger.name}/{record.filename}"
    return True


logger.addFilter(_name_the_package)


def make_visible() -> None:
    """Makes "staged" and "committed" show in a script that never set logging up."""
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.hasHandlers():
        logger.addHandler(_Fallback())


class _Fallback(logging.Handler):
    """Prints until the root logger gets a handler, which absl adds at its first message."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:
            stream = logging.StreamHandler()
            stream.setFormatter(logging.Formatter("%(levelname)s:%(name)s:%(message)s"))
            stream.emit(record)
