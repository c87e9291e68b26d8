"""One event file for each folder that summaries go to, none of which waits for a bucket."""

from __future__ import annotations

import contextlib

from tfckpt_hooks.publish.outside_files import OutsideFiles
from tfckpt_hooks.publish.side_file_sender import SideFileSender
from tfckpt_hooks.storage.connection import Connection
from tfckpt_hooks.storage.location import folder_within
from tfckpt_hooks.training.summaries.event_writers import StagedEventWriter


class EventFiles:
    """TensorBoard follows only a folder's newest file, so all who write to a folder share one."""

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
            if folder is None:
                outside = OutsideFiles(logdir, self._connection)
                self._outside.callback(outside.close)
                self._by_folder[key] = StagedEventWriter(logdir, "", outside.append)
            else:
                append, flush = self._sender.append, self._sender.flush
                self._by_folder[key] = StagedEventWriter(logdir, folder, append, flush)
        return self._by_folder[key]

    def close(self) -> None:
        self._outside.close()
