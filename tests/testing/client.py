"""Plain HTTP calls to an emulator, with no retries to hide what it answers."""

import http.client
import json
import socket
import time
from urllib.parse import quote, urlsplit

import requests

from tfckpt_hooks.formats import crc

OBJECTS = "/storage/v1/b/bucket/o"


class Client(requests.Session):
    def __init__(self, emulator):
        super().__init__()
        self.trust_env = False
        self.url = emulator.url

    def object_url(self, name):
        return f"{self.url}{OBJECTS}/{quote(name, safe='')}"

    def upload(self, name, data, metadata=None, headers=None, timeout=10, **params):
        resource = json.dumps({"name": name, **(metadata or {})}).encode()
        body = (
            b"--cut\r\nContent-Type: application/json\r\n\r\n%b\r\n--cut\r\n\r\n%b\r\n--cut--\r\n"
        )
        return self.post(
            f"{self.url}/upload{OBJECTS}",
            params={"uploadType": "multipart", **params},
            data=body % (resource, data),
            headers={"Content-Type": "multipart/related; boundary=cut", **(headers or {})},
            timeout=timeout,
        )

    def open_session(self, name, **params):
        params = {"uploadType": "resumable", "name": name, **params}
        return self.post(f"{self.url}/upload{OBJECTS}", params=params).headers["Location"]

    def stat(self, name, timeout=10, **params):
        return self.get(self.object_url(name), params=params, timeout=timeout)

    def read(self, name, headers=None, stream=False, **params):
        params = {"alt": "media", **params}
        return self.get(self.object_url(name), params=params, headers=headers, stream=stream)

    def remove(self, name, **params):
        return self.delete(self.object_url(name), params=params)

    def compose(self, name, sources, extra=None, **params):
        sources = [{"name": s} if isinstance(s, str) else s for s in sources]
        body = {"sourceObjects": sources, **(extra or {})}
        return self.post(self.object_url(name) + "/compose", params=params, json=body)

    def rewrite(self, source, name, **params):
        return self.post(f"{self.object_url(source)}/rewriteTo/b/bucket/o/{name}", params=params)

    def pages(self, **params):
        while True:
            page = self.get(self.url + OBJECTS, params=params).json()
            yield page
            if "nextPageToken" not in page:
                return
            params["pageToken"] = page["nextPageToken"]


def checksum(data):
    return crc.to_base64(crc.crc32c(data))


def reason(reply):
    return reply.status_code, reply.json()["error"]["errors"][0]["reason"]


def raw_socket(emulator):
    address = urlsplit(emulator.url)
    return socket.create_connection((address.hostname, address.port), timeout=10)


def raw_reply(sock):
    reply = http.client.HTTPResponse(sock)
    reply.begin()
    return reply.status, reply.read()


def wait_until(condition):
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
