"""Answers a reader's questions about a bucket, through our client instead of TensorFlow's.

TensorFlow takes a state file that it cannot read for none, and answers from fresh weights.
"""

from __future__ import annotations

import contextlib
import math
import tempfile
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Callable, Iterator, Mapping

from tfckpt_hooks.errors import CheckpointError, RetriesExhausted, SettingError, StoreError
from tfckpt_hooks.events import logger, make_visible
from tfckpt_hooks.formats import names
from tfckpt_hooks.operations.follow import follow
from tfckpt_hooks.run import integrity
from tfckpt_hooks.run.diagnosis import repair_command
from tfckpt_hooks.run.holds import holding
from tfckpt_hooks.run.latest import find_latest
from tfckpt_hooks.run.reader import RunReader, is_whole, reader_of
from tfckpt_hooks.run.scores import add_scores
from tfckpt_hooks.run.small_objects import update
from tfckpt_hooks.runtime.waiting import Progress
from tfckpt_hooks.storage.connection import Connection
from tfckpt_hooks.storage.disk import Disk
from tfckpt_hooks.storage.location import Location, parse_location
from tfckpt_hooks.storage.locks import FileLock
from tfckpt_hooks.storage.store import Body
from tfckpt_hooks.training.settings import Settings
from tfckpt_hooks.transfer.download import JOURNAL, Downloader, remove_abandoned
from tfckpt_hooks.transfer.scan import ByteRange

if TYPE_CHECKING:
    from tfckpt_hooks.training.job import TrainingJob


_LOOKS = 3
# Of the checkpoints that this process has read. T5 reads and scores through different readers.
_index_crcs: dict[tuple[Location, str], int | None] = {}


class PatientReader:
    """Waits out outages for a reader. Each call connects anew, and leaves nothing open."""

    def __init__(self, settings: Settings, job_in: Callable[[Location], TrainingJob | None]):
        self._job_in = job_in
        self.rate = settings.rate
        self._settings = settings

    @contextlib.contextmanager
    def connected(self, folder: str) -> Iterator[Connection]:
        make_visible()
        connection = self._settings.connect(parse_location(folder), public=True)
        connection.events.tell_of_retries()
        with contextlib.closing(connection):
            yield connection

    def latest(self, folder: str) -> str | None:
        """Returns the latest checkpoint's path, or None only if the run has no checkpoint."""
        job = self._job_in(parse_location(folder))
        if job:
            return job.latest()[0]
        with self.connected(folder) as connection:
            reader = _reader(connection)
            for _ in range(_LOOKS):  # A job may commit or delete between two of these requests.
                stored = reader.read_state()
                found = [] if stored.info else reader.checkpoints(names.DEFAULT_BASENAME)
                latest = find_latest(reader, stored, [one for one in found if one.index_file])
                if latest.may_load:
                    return latest.target.path if latest.target else None
        raise SettingError(  # It is a ValueError too, as TensorFlow's is.
            f"{folder} has no checkpoint to read. {latest.problem} Pass a checkpoint_path, or run: "
            f"{repair_command(reader.url(''))}"
        )

    @contextlib.contextmanager
    def reading(self, path: str) -> Iterator[None]:
        """Keeps that checkpoint from deletion, and notes its weights for `record_scores`."""
        folder, prefix = names.split_path(path)
        with contextlib.ExitStack() as stack:
            try:
                job = self._job_in(parse_location(folder))
                if job and threading.current_thread() is threading.main_thread():  # In a hook.
                    stack.enter_context(job.progress.doing("evaluating"))
                connection = stack.enter_context(self.connected(folder))
                stack.enter_context(holding(connection, [prefix]))
                index = connection.store.stat(f"{prefix}.{names.INDEX}")
                _index_crcs[connection.location, prefix] = index.crc if index else None
            except RetriesExhausted:
                raise
            except (SettingError, StoreError):  # TensorFlow may read where we cannot.
                pass
            yield

    def has(self, path: str) -> bool:
        """Tells whether `path` is a checkpoint with all its files."""
        folder, prefix = names.split_path(path)
        if not prefix or folder.rstrip("/") == "gs:":
            return False
        with self.connected(folder) as connection:
            return is_whole(connection, path)

    def whole(self, folder: str) -> list[str]:
        """Returns the names of the checkpoints that have all their files."""
        with self.connected(folder) as connection:
            return [one.prefix for one in _reader(connection).whole(names.DEFAULT_BASENAME)]

    def follow(self, folder: str) -> Iterator[str]:
        """Yields as `tf.train.checkpoints_iterator` does, but skips none that awaits its score."""
        with self.connected(folder) as connection:
            checkpoints = follow(connection, _reader(connection), math.inf, skipping=True)
            with contextlib.closing(checkpoints):
                yield from (checkpoint.path for checkpoint in checkpoints)

    def write(self, url: str, body: Body) -> None:
        folder, name = names.split_path(url)
        with self.connected(folder) as connection:
            update(connection.store, name, lambda old: body)

    @contextlib.contextmanager
    def local_copy(self, path: str, is_checkpoint: bool) -> Iterator[str]:
        """Yields a downloaded copy, or `path` if that is local, missing, or too large to copy."""
        (folder, name), parent = names.split_path(path), self._settings.staging_dir
        with contextlib.ExitStack() as stack:
            scratch = None
            with contextlib.suppress(OSError):
                if path.startswith("gs://"):
                    scratch = stack.enter_context(_scratch(parent))
            if scratch:
                with self.connected(folder) as connection:
                    if _download(connection, name, is_checkpoint, scratch):
                        path = str(scratch / name)
            yield path

    def record_scores(self, folder: str, prefix: str, scores: Mapping[str, float]) -> None:
        """Records the scores of the weights that were read. A failure only warns."""
        try:
            with self.connected(folder) as connection:
                reader = _reader(connection)
                checkpoint = reader.find(prefix)
                if not (checkpoint and checkpoint.index_file and scores):
                    return
                crc = reader.crc_of(checkpoint.index_file)
                if _index_crcs.get((connection.location, prefix), crc) != crc:
                    raise CheckpointError("it has been saved anew since it was read.")
                add_scores(connection.store, reader, checkpoint, scores)
        except CheckpointError as error:
            logger.warning("The scores of %s are not recorded: %s", prefix, error)


def _reader(connection: Connection) -> RunReader:
    return reader_of(connection, integrity.SIZES)


@contextlib.contextmanager
def _scratch(parent: Path) -> Iterator[Path]:
    """Makes a folder for a copy, after removing those that killed readers have left."""
    Disk().make_folder(parent)
    remove_abandoned(parent.glob("reading-*"))
    scratch = tempfile.TemporaryDirectory(prefix="reading-", dir=parent)
    with scratch as folder, FileLock(Path(folder)) as lock:
        lock.try_acquire()
        Path(folder, JOURNAL).touch()
        yield Path(folder)


def _download(connection: Connection, name: str, is_checkpoint: bool, folder: Path) -> bool:
    store = connection.store
    if is_checkpoint:
        files = [i for s, i in RunReader(store).files_of(name).items() if s != names.META]
    else:
        files = list(filter(None, [store.stat(name)]))
    size = sum(info.size for info in files)
    if not files or any(info.gzipped for info in files) or 2 * size > Disk().space(folder)[0]:
        return False
    ranges = [ByteRange("A file", i, 0, i.size, store.crc_of(i), folder / i.name) for i in files]
    downloader = Downloader(store, connection.pool, Progress(connection.clock))
    downloader.fetch(ranges, folder / JOURNAL)
    return True
