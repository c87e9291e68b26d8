"""The handle that a test holds on an emulator process."""

from __future__ import annotations

import contextlib
import dataclasses
import http.client
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any, Iterable, Iterator
from urllib.parse import urlencode

from tfckpt_hooks.testing._checks import check_number
from tfckpt_hooks.testing._faults import FaultPlan, plan_to_json
from tfckpt_hooks.testing._redirect import client_environment, trusting_command
from tfckpt_hooks.testing._request import Request
from tfckpt_hooks.testing._settings import CONTROL_PATH, HOST, Settings

_CONTROL_TIMEOUT = 60


class Emulator:
    """Cloud Storage on loopback, kept in `folder`. A bucket named "bucket" always exists.

    The server runs in a child process, because TensorFlow can hold the GIL while it waits for
    a reply.

    Args:
        folder: Where objects are kept. Each sub-folder is a bucket.
        port: The port to listen on; 0 picks a free one.
        name_interval: A second change of one name within this many seconds gets 429.
        page_size: The most entries on a page of a listing.
        requester_pays: Whether to refuse requests that name no billing project.
        tokens: The bearer tokens to accept. By default none is needed.
        soft_delete_seconds: For how long a deleted or replaced object stays billable.
        versioning: Whether it stays for good, unless it is deleted by its generation.
        autoclass: Whether objects of 128 KiB or more cool after 30 days unread, beyond compose.
        hierarchical: Whether folders outlive their objects.
        default_hold: Whether every new object gets an event-based hold.
        consumed_destination: What a compose does to a destination that it also consumes, which
            Google does not document: "replaced", "billed" (replaced, and the old copy stays
            billable), "deleted" once written, "deleted_first" and so never written, or "refused".
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        port: int = 0,
        name_interval: float = 1.0,
        page_size: int = 1000,
        requester_pays: bool = False,
        tokens: Iterable[str] | None = None,
        soft_delete_seconds: float = 0,
        versioning: bool = False,
        autoclass: bool = False,
        hierarchical: bool = False,
        default_hold: bool = False,
        consumed_destination: str = "replaced",
    ) -> None:
        if isinstance(tokens, str):
            tokens = [tokens]
        self._settings = Settings(
            folder=str(Path(folder).expanduser().absolute()),
            port=port,
            name_interval=name_interval,
            page_size=page_size,
            requester_pays=requester_pays,
            tokens=None if tokens is None else list(tokens),
            soft_delete_seconds=soft_delete_seconds,
            versioning=versioning,
            autoclass=autoclass,
            hierarchical=hierarchical,
            default_hold=default_hold,
            consumed_destination=consumed_destination,
        )
        self._process: subprocess.Popen[bytes] | None = None
        self._port = 0

    def __enter__(self) -> Emulator:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def start(self) -> Emulator:
        """Starts the server, if it is not running, and returns once it listens."""
        if self._process is None:
            self._process = _spawn_server()
            try:
                self._port = _configure_server(self._process, self._settings)
            except BaseException:
                self.stop()
                raise
        return self

    def stop(self) -> None:
        """Stops the server, if it is running. The objects stay in the folder."""
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._process = None

    @property
    def url(self) -> str:
        """Where the server listens, such as http://127.0.0.1:40123."""
        return f"http://{HOST}:{self._running_port()}"

    def environment(self) -> dict[str, str]:
        """Returns the variables that bring a process's gs:// traffic here."""
        return client_environment(self._settings, self._running_port())

    def command(self, argv: Iterable[str | os.PathLike[str]]) -> list[str]:
        """Returns `argv`, wrapped if TensorFlow would not trust the emulator otherwise."""
        if isinstance(argv, str):
            raise TypeError("argv must be a list of arguments, not one string")
        return trusting_command([os.fspath(word) for word in argv], self._settings.certificate)

    def set_faults(self, plan: FaultPlan | None) -> None:
        """Replaces the fault plan and starts its clock. None makes the emulator healthy."""
        if plan is not None and not isinstance(plan, FaultPlan):
            raise TypeError(f"plan must be a FaultPlan or None; got {plan!r}")
        self._ask("set_faults", body=plan_to_json(plan or FaultPlan()))

    def requests(self, clear: bool = False) -> list[Request]:
        """Returns the last 100,000 requests in order of arrival. `clear` forgets them."""
        rows = json.loads(self._ask("take_requests" if clear else "requests"))
        return [Request(**row) for row in rows]

    def create_bucket(self, name: str) -> None:
        """Creates a bucket, unless it exists."""
        self._ask("create_bucket", f"gs://{name}")

    def names(self, url_prefix: str) -> list[str]:
        """Returns the sorted full names, without the bucket, of the objects that start so."""
        return list(json.loads(self._ask("names", url_prefix)))

    def read(self, url: str) -> bytes:
        """Returns an object's bytes. Raises FileNotFoundError if there is none."""
        return self._ask("read", url)

    def write(self, url: str, data: bytes) -> None:
        """Creates or replaces an object."""
        if isinstance(data, str):
            raise TypeError("data must be bytes, not str")
        self._ask("write", url, data)

    def delete(self, url: str) -> None:
        """Deletes an object. Raises FileNotFoundError if there is none."""
        self._ask("delete", url)

    def update(self, url: str, **fields: object) -> None:
        """Sets fields of an object's JSON resource, such as `temporaryHold` or `metadata`."""
        self._ask("update", url, json.dumps(fields).encode())

    def describe(self, url: str) -> dict[str, Any]:
        """Returns an object's JSON resource."""
        return dict(json.loads(self._ask("describe", url)))

    def billable_bytes(self, url_prefix: str) -> int:
        """Counts the live, noncurrent and soft-deleted bytes of the objects that start so."""
        return int(self._ask("billable_bytes", url_prefix))

    def folders(self, url_prefix: str) -> list[str]:
        """Lists the folders of a hierarchical bucket, as `names` does objects."""
        return list(json.loads(self._ask("folders", url_prefix)))

    def advance(self, seconds: float) -> None:
        """Lets that time pass for soft delete and Autoclass."""
        check_number("seconds", seconds, 0)
        self._ask("advance", body=json.dumps(seconds).encode())

    def download(self, url_prefix: str, folder: str | os.PathLike[str]) -> None:
        """Copies what is below the directory `url_prefix` into the local `folder`."""
        bucket, prefix = _split_url(url_prefix.rstrip("/") + "/")
        root = Path(folder).resolve()
        root.mkdir(parents=True, exist_ok=True)
        for name in self.names(f"gs://{bucket}/{prefix}"):
            if name.endswith("/"):
                continue
            target = (root / name[len(prefix) :].lstrip("/")).resolve()
            if root not in target.parents:
                raise ValueError(f"The object {name!r} would land outside {root}")
            target.parent.mkdir(parents=True, exist_ok=True)
            with self._open("read", f"gs://{bucket}/{name}") as reply, target.open("wb") as file:
                shutil.copyfileobj(reply, file)

    def _running_port(self) -> int:
        if self._process is None:
            raise RuntimeError("The emulator is not running: call start(), or use it in `with`.")
        return self._port

    def _ask(self, order: str, url: str | None = None, body: bytes = b"") -> bytes:
        with self._open(order, url, body) as reply:
            return reply.read()

    @contextlib.contextmanager
    def _open(
        self, order: str, url: str | None, body: bytes = b""
    ) -> Iterator[http.client.HTTPResponse]:
        bucket, name = ("", "") if url is None else _split_url(url)
        query = urlencode({"bucket": bucket, "name": name})
        connection = http.client.HTTPConnection(HOST, self._running_port(), _CONTROL_TIMEOUT)
        with contextlib.closing(connection):
            connection.request("POST", f"{CONTROL_PATH}{order}?{query}", body)
            reply = connection.getresponse()
            if reply.status >= 400:
                kind = {400: ValueError, 404: FileNotFoundError}.get(reply.status, OSError)
                raise kind(json.load(reply)["error"]["message"])
            yield reply


def _split_url(url: str) -> tuple[str, str]:
    bucket, _, name = url[len("gs://") :].partition("/")
    if not url.startswith("gs://") or not bucket:
        raise ValueError(f"Expected a URL such as gs://bucket/name; got {url!r}")
    return bucket, name


def _spawn_server() -> subprocess.Popen[bytes]:
    import_path = [*sys.path, str(Path(__file__).parents[2])]
    return subprocess.Popen(
        [sys.executable, "-m", "tfckpt_hooks.testing._server", str(os.getpid())],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, import_path))},
        # Ctrl-C must not take the bucket away from a parent that is still draining to it.
        start_new_session=True,
    )


def _configure_server(process: subprocess.Popen[bytes], settings: Settings) -> int:
    """Hands over the settings, off the command line since they hold tokens. Returns the port."""
    assert process.stdin and process.stdout
    with process.stdin, process.stdout:
        process.stdin.write(json.dumps(dataclasses.asdict(settings)).encode())
        process.stdin.close()
        answer = json.loads(process.stdout.readline() or '{"error": "see its standard error"}')
    if "error" in answer:
        raise RuntimeError(f"The emulator did not start: {answer['error']}")
    return int(answer["port"])
