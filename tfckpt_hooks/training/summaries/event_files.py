"""Event files, written through the stage instead of by TensorFlow's blocking writer."""

from __future__ import annotations

import contextlib
import socket
import struct
import time
import uuid
from typing import Any, Callable

import tensorflow.compat.v1 as tf

from tfckpt_hooks.formats import crc
from tfckpt_hooks.publish.outside_files import OutsideFiles
from tfckpt_hooks.publish.side_files import SideFileSender
from tfckpt_hooks.storage.connection import Connection
from tfckpt_hooks.storage.location import folder_within


class NullEventWriter:
    """Has the methods that a FileWriter calls on its `event_writer`."""

    def __init__(self, logdir: str) -> None:
        self._logdir = logdir

    def get_logdir(self) -> str:
        return self._logdir

    def add_event(self, event: Any) -> None:
        """Drops the event."""

    def flush(self) -> None:
        """Does nothing, since no event is kept."""

    def close(self) -> None:
        self.flush()

    def reopen(self) -> None:
        """Does nothing, since closing only flushes."""


class StagedEventWriter(NullEventWriter):
    """Hands its records to `append(name, data)`, which must not wait for the bucket."""

    def __init__(
        self,
        logdir: str,
        folder: str,
        append: Callable[[str, bytes], None],
        flush: Callable[[str], None] = lambda name: None,
    ) -> None:
        super().__init__(logdir)
        self._append = append
        self._flush = flush
        host = socket.gethostname()
        stem = f"{folder}events.out.tfevents.{int(time.time())}.{host}{ordered_suffix()}"
        # The graph's comes first by name, since TensorBoard follows only a folder's last file.
        self._graph_name, self._name = f"{stem}.graph", f"{stem}.summaries"
        self._header = _header()

    def add_event(self, event: Any) -> None:
        header, self._header = self._header, b""
        self._append(self._name, header + _record(event))

    def flush(self) -> None:
        self._flush(self._name)

    def add_graph(self, graph_def: bytes, meta_graph: bytes) -> None:
        graph = tf.Event(wall_time=time.time(), graph_def=graph_def)
        meta = tf.Event(wall_time=time.time(), meta_graph_def=meta_graph)
        self._append(self._graph_name, _header() + _record(graph) + _record(meta))


def ordered_suffix() -> str:
    """Returns a suffix that sorts after earlier ones, since TensorBoard never goes back."""
    return f".{time.time_ns()}.{uuid.uuid4().hex[:6]}"


def _header() -> bytes:
    return _record(tf.Event(wall_time=time.time(), file_version="brain.Event:2"))


def _record(event: Any) -> bytes:
    def checked(data: bytes) -> bytes:
        return data + struct.pack("<I", crc.mask(crc.crc32c(data)))

    data = event.SerializeToString()
    return checked(struct.pack("<Q", len(data))) + checked(data)


class EventFiles:
    """Gives all who write to a folder one writer, since TensorBoard follows only one file."""

    def __init__(self, connection: Connection, sender: SideFileSender) -> None:
        self._connection, self._location = connection, connection.location
        self._sender = sender
        self._by_folder: dict[str, StagedEventWriter] = {}
        self._outside = contextlib.ExitStack()

    def is_in_model_dir(self, logdir: str) -> bool:
        return folder_within(self._location, logdir) is not None

    def writer_for(self, logdir: str) -> StagedEventWriter:
        folder = folder_within(self._location, logdir)
        key = f"/{logdir.rstrip('/')}" if folder is None else folder
        if key not in self._by_folder:
            if "://" in logdir and not logdir.startswith(("gs://", "file://")):
                self._by_folder[key] = self._outside.enter_context(tf.summary.FileWriter(logdir))
            elif folder is None:
                outside = OutsideFiles(logdir, self._connection)
                self._outside.callback(outside.close)
                self._by_folder[key] = StagedEventWriter(logdir, "", outside.append)
            else:
                append, flush = self._sender.append, self._sender.flush
                self._by_folder[key] = StagedEventWriter(logdir, folder, append, flush)
        return self._by_folder[key]

    def close(self) -> None:
        self._outside.close()
