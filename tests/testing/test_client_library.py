"""google-cloud-storage as the judge."""

import io
import os

import pytest
from google.api_core import exceptions
from google.auth.credentials import AnonymousCredentials
from google.cloud import storage

from tests.testing.client import checksum

MIB = 1 << 20


@pytest.fixture
def library(emulator, monkeypatch):
    for variable, value in emulator.environment().items():
        monkeypatch.setenv(variable, value)
    return storage.Client(project="test", credentials=AnonymousCredentials())


@pytest.fixture
def bucket(library):
    return library.bucket("bucket")


def download(blob, **options):
    file = io.BytesIO()
    blob.download_to_file(file, **options)
    return file.getvalue()


@pytest.mark.parametrize("size", [0, 5, MIB + 1, 9 * MIB])
def test_round_trip(bucket, size):
    data = os.urandom(size)
    blob = bucket.blob("a b/é+%#?")
    blob.metadata = {"writer": "me"}
    blob.upload_from_string(data, content_type="text/plain")
    found = bucket.get_blob(blob.name)
    assert (found.size, found.crc32c, found.generation) == (size, checksum(data), blob.generation)
    assert (found.metadata, found.content_type) == ({"writer": "me"}, "text/plain")
    assert found.updated is not None
    assert download(found) == data


@pytest.mark.parametrize("size", [MIB // 2, MIB // 2 + 3])
def test_chunked_upload_of_unknown_size(bucket, size):
    data = os.urandom(size)
    blob = bucket.blob("a", chunk_size=MIB // 4)
    blob.upload_from_file(io.BytesIO(data))
    assert download(blob) == data
    assert download(bucket.blob("a"), start=10, end=MIB // 3) == data[10 : MIB // 3 + 1]


def test_compose_copy_list_and_delete(library, bucket):
    parts = [bucket.blob(f"parts/{number:02}") for number in range(12)]
    for part in parts:
        part.upload_from_string(part.name[-1])
    whole = bucket.blob("whole")
    whole.compose(parts)
    assert bucket.blob("rewritten").rewrite(whole) == (None, 12, 12)
    assert download(bucket.copy_blob(whole, bucket, "copied")) == b"012345678901"
    with pytest.raises(exceptions.PreconditionFailed):
        whole.upload_from_string("again", if_generation_match=0)
    whole.delete()
    assert not bucket.blob("whole").exists()
    listing = library.list_blobs("bucket", delimiter="/")
    assert [blob.name for blob in listing] == ["copied", "rewritten"]
    assert listing.prefixes == {"parts/"}
    assert len(list(library.list_blobs("bucket", prefix="parts/"))) == 12


def test_buckets(library):
    assert library.lookup_bucket("made-by-library") is None
    library.create_bucket("made-by-library")
    assert library.get_bucket("made-by-library").name == "made-by-library"
    with pytest.raises(exceptions.Conflict):
        library.create_bucket("made-by-library")


def test_transfer_manager(emulator, bucket, tmp_path):
    manager = pytest.importorskip("google.cloud.storage.transfer_manager")
    data = os.urandom(11 * MIB)
    (tmp_path / "file").write_bytes(data)
    manager.upload_chunks_concurrently(
        str(tmp_path / "file"), bucket.blob("a/b"), chunk_size=5 * MIB, worker_type=manager.THREAD
    )
    assert emulator.read("gs://bucket/a/b") == data
