"""Upload protocols, and the HTTP beneath them."""

import contextlib
import os
import re

import pytest

from tests.testing.client import OBJECTS, checksum, raw_reply, raw_socket, wait_until

CHUNK = 256 << 10
MEDIA_UPLOAD = f"POST /upload{OBJECTS}?uploadType=media&name=a HTTP/1.1\r\n".encode()


@pytest.mark.parametrize("size", [0, 1, 400, 700, (1 << 20) + 430, (1 << 20) + 700])
def test_multipart_data_is_kept_exactly(client, size):
    data = os.urandom(size) + b"\r\n"[:size]
    assert client.upload("a", data, {"crc32c": checksum(data)}).ok
    assert client.read("a").content == data


def test_a_wrong_checksum_stores_nothing(emulator, client):
    wrong = {"X-Goog-Hash": f"md5=AAAA, crc32c={checksum(b'other')}"}
    assert client.upload("a", b"data", {"crc32c": checksum(b"other")}).status_code == 400
    assert client.upload("a", b"data", headers=wrong).status_code == 400
    session = client.open_session("a")
    assert client.put(session, b"data", headers=wrong).status_code == 400
    assert client.put(session, b"data").status_code == 410
    assert emulator.names("gs://bucket") == []


def test_resumable_upload(emulator, client):
    def put(content_range, body=b""):
        reply = client.put(session, body, headers={"Content-Range": f"bytes {content_range}"})
        return reply.status_code, dict(reply.headers).get("Range")

    data = os.urandom(CHUNK + 10)
    session = client.open_session("a")
    assert put("*/*") == (308, None)
    assert put("0-9/*", data[:10]) == (400, None)
    assert put(f"{CHUNK}-{CHUNK + 9}/{len(data)}", data[CHUNK:]) == (400, None)
    assert put(f"0-{CHUNK - 1}/*", data[:CHUNK]) == (308, f"bytes=0-{CHUNK - 1}")
    assert put(f"*/{len(data)}") == (308, f"bytes=0-{CHUNK - 1}")
    assert emulator.names("gs://bucket") == []
    assert put(f"0-{CHUNK + 9}/{len(data)}", bytes(CHUNK) + data[CHUNK:]) == (200, None)
    assert put("*/*") == (200, None)
    assert emulator.read("gs://bucket/a") == data


def test_a_sessions_precondition_is_checked_at_commit(client):
    session = client.open_session("a", ifGenerationMatch=0)
    client.upload("a", b"first")
    assert client.put(session, b"second").status_code == 412
    assert client.delete(session).status_code == 499
    assert client.delete(session).status_code == 410


def test_xml_multipart_rules(emulator, client):
    url = f"{client.url}/bucket/a"
    refused = client.post(f"{url}?uploads", headers={"x-goog-if-generation-match": "0"})
    assert "<Code>NotImplemented</Code>" in refused.text
    url += (
        "?uploadId=" + re.search("<UploadId>(.*)</UploadId>", client.post(f"{url}?uploads").text)[1]
    )
    tags = {n: client.put(f"{url}&partNumber={n}", b"small").headers["ETag"] for n in (1, 2)}
    parts = "".join(
        f"<Part><PartNumber>{n}</PartNumber><ETag>{tags[n]}</ETag></Part>" for n in tags
    )
    completion = f"<CompleteMultipartUpload>{parts}</CompleteMultipartUpload>"
    assert "EntityTooSmall" in client.post(url, completion).text
    assert client.delete(url).status_code == 204
    assert client.post(url, completion).status_code == 404
    assert emulator.names("gs://bucket") == []


def test_continue_chunked_bodies_and_keep_alive(emulator):
    with raw_socket(emulator) as sock:
        sock.sendall(MEDIA_UPLOAD + b"Transfer-Encoding: chunked\r\nExpect: 100-continue\r\n\r\n")
        assert sock.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        sock.sendall(b"2\r\nab\r\n1\r\nc\r\n0\r\n\r\n")
        assert raw_reply(sock)[0] == 200
        sock.sendall(f"GET /download{OBJECTS}/a?alt=media HTTP/1.1\r\n\r\n".encode())
        assert raw_reply(sock) == (200, b"abc")


def test_a_cut_upload_stores_nothing(emulator):
    with raw_socket(emulator) as sock:
        sock.sendall(MEDIA_UPLOAD + b"Content-Length: 10\r\n\r\nhalf")
        wait_until(emulator.requests)
    assert emulator.names("gs://bucket") == []


def test_many_connections_at_once(emulator):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(raw_socket(emulator)) for _ in range(220)]
        for sock in sockets:
            sock.sendall(MEDIA_UPLOAD + b"Content-Length: 1\r\n\r\nx")
        assert {raw_reply(sock)[0] for sock in sockets} == {200}


@pytest.mark.parametrize(("request_line", "status"), [("CONNECT {}", 403), ("GET http://{}/", 404)])
def test_nothing_is_forwarded(emulator, request_line, status):
    own_address = emulator.url[len("http://") :]
    with raw_socket(emulator) as sock:
        sock.sendall(f"{request_line.format(own_address)} HTTP/1.1\r\n\r\n".encode())
        assert raw_reply(sock)[0] == status
