"""Cloud Storage's contract for objects, over plain HTTP."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.testing.client import OBJECTS, Client, checksum, reason
from tfckpt_hooks.testing import Emulator


def test_every_operation_honours_if_generation_match(client):
    client.upload("source", b"s")
    stale = client.upload("a", b"1", ifGenerationMatch=0).json()["generation"]
    for act in [
        lambda **match: client.upload("a", b"2", **match),
        lambda **match: client.compose("a", ["source"], **match),
        lambda **match: client.rewrite("source", "a", **match),
        lambda **match: client.stat("a", **match),
        lambda **match: client.read("a", **match),
        lambda **match: client.remove("a", **match),
    ]:
        live = client.upload("a", b"3").json()["generation"]
        assert int(live) > int(stale)
        for wrong in (0, stale):
            assert reason(act(ifGenerationMatch=wrong)) == (412, "conditionNotMet")
        assert act(ifGenerationMatch=live).ok
    assert client.upload("a", b"", ifGenerationMatch=live).status_code == 412
    assert reason(client.remove("a", ifGenerationMatch=live)) == (404, "notFound")


def test_one_of_many_racing_creates_wins(emulator):
    def create(number):
        with Client(emulator) as client:
            return client.upload("a", bytes([number]) * 100_000, ifGenerationMatch=0).status_code

    with ThreadPoolExecutor(16) as pool:
        statuses = list(pool.map(create, range(16)))
    assert sorted(statuses) == [200] + [412] * 15
    assert emulator.read("gs://bucket/a") == bytes([statuses.index(200)]) * 100_000


def test_a_replaced_generation_is_gone(client):
    old = client.upload("a", b"old").json()["generation"]
    assert client.read("a", generation=old).content == b"old"
    client.upload("a", b"new")
    assert client.read("a", generation=old).status_code == 404
    assert client.remove("a", generation=old).status_code == 404


@pytest.mark.parametrize(
    ("asked", "expected"),
    [("2-4", b"234"), ("3-", b"345"), ("-2", b"45"), ("0-99", b"012345"), ("6-", None)],
)
def test_ranges_across_components(client, asked, expected):
    client.upload("a", b"012")
    client.upload("b", b"345")
    client.compose("c", ["a", "b"])
    reply = client.read("c", headers={"Range": f"bytes={asked}"})
    assert reply.status_code == (206 if expected else 416)
    assert expected is None or reply.content == expected


def test_compose(emulator, client):
    generation = client.upload("a", b"ab").json()["generation"]
    assert client.compose("c", []).status_code == 400
    assert client.compose("c", ["a"] * 33).status_code == 400
    assert client.compose("c", [{"name": "a", "generation": 1}]).status_code == 404
    pinned = {"name": "a", "objectPreconditions": {"ifGenerationMatch": 1}}
    assert client.compose("c", [pinned]).status_code == 412

    sources = [{"name": "a", "generation": generation}] * 32
    whole = client.compose("c", sources, {"destination": {"crc32c": checksum(b"wrong")}}).json()
    assert (whole["size"], whole["crc32c"]) == ("64", checksum(b"ab" * 32))
    assert client.compose("c", ["c", "a"], {"deleteSourceObjects": True}).ok
    assert emulator.names("gs://bucket") == ["c"]
    assert emulator.read("gs://bucket/c") == b"ab" * 33


def test_paging_yields_each_entry_once_and_some_pages_are_short(emulator, client):
    names = [f"run/{number:03}" for number in range(100)]
    for name in [*names, "run/010/x", "run/010/y", "run/sub/", "run-old/0"]:
        emulator.write(f"gs://bucket/{name}", b"")
    pages = list(client.pages(prefix="run/", delimiter="/", maxResults=4))
    assert [item["name"] for page in pages for item in page.get("items", [])] == names
    assert [name for page in pages for name in page.get("prefixes", [])] == ["run/010/", "run/sub/"]
    sizes = [len(page.get("items", []) + page.get("prefixes", [])) for page in pages[:-1]]
    assert min(sizes) < max(sizes) == 4
    assert max(len(page["items"]) for page in client.pages(maxResults=500)) == 10
    assert list(client.pages(prefix="none")) == [{"kind": "storage#objects"}]
    assert list(client.pages(prefix="run-", fields="items(name,size),nextPageToken")) == [
        {"items": [{"name": "run-old/0", "size": "0"}]}
    ]


@pytest.mark.parametrize(
    "name", ["", ".", "..", "a\nb", "a\rb", "é" * 513, ".well-known/acme-challenge/x", "\ud800"]
)
def test_bad_names(client, name):
    assert client.upload(name, b"").status_code == 400


@pytest.mark.parametrize("name", ["é" * 512, "../a", "a//b/", "a/compose", "% +#?"])
def test_odd_names(client, name):
    assert client.upload(name, b"x").ok
    assert client.read(name).content == b"x"


def test_malformed_requests_get_400_and_keep_the_connection(client):
    assert client.stat("a", ifGenerationMatch="x").status_code == 400
    assert client.get(client.url + OBJECTS, params={"pageToken": "?"}).status_code == 400
    for body in (b"{", b"[]", b"{}", b'{"sourceObjects": [1]}'):
        assert client.post(client.object_url("a") + "/compose", data=body).status_code == 400
    assert client.upload("a", b"").ok


def test_one_change_an_interval_per_name(tmp_path):
    with Emulator(tmp_path, name_interval=600) as emulator, Client(emulator) as client:
        emulator.write("gs://bucket/a", b"back doors do not count")
        assert client.upload("a", b"1").ok
        assert client.upload("b", b"2").ok
        for reply in (client.upload("a", b""), client.remove("a"), client.compose("a", ["b"])):
            assert reason(reply) == (429, "rateLimitExceeded")
        assert client.upload("a", b"", ifGenerationMatch=0).status_code == 412
        assert client.compose("c", ["a", "b"], {"deleteSourceObjects": True}).ok
        assert client.read("c").content == b"12"


def test_tokens_and_requester_pays(tmp_path):
    with Emulator(tmp_path, tokens=["secret"], requester_pays=True) as emulator:
        client = Client(emulator)
        assert client.upload("a", b"", userProject="p").status_code == 401
        client.headers["Authorization"] = "Bearer expired"
        assert client.upload("a", b"", userProject="p").status_code == 401
        client.headers["Authorization"] = "Bearer secret"
        assert reason(client.upload("a", b"")) == (400, "UserProjectMissing")
        assert client.upload("a", b"", headers={"x-goog-user-project": "p"}).ok
        session = client.open_session("b", userProject="p")
        assert Client(emulator).put(session, b"data").ok
        assert "secret" not in repr(emulator.requests())
        assert emulator.environment()["GOOGLE_AUTH_TOKEN_FOR_TESTING"] == "secret"


def test_compose_moves_no_data_and_space_is_freed_after_the_last_read(tmp_path):
    def stored_bytes():
        return sum(path.stat().st_size for path in tmp_path.glob(".emulator/blobs/*"))

    data = os.urandom(16 << 20)
    with Emulator(tmp_path, name_interval=0) as emulator, Client(emulator) as client:
        client.upload("a", data)
        client.upload("b", b"end")
        client.upload("refused", b"data", {"crc32c": checksum(b"other")})
        client.compose("c", ["a", "a", "b"], {"deleteSourceObjects": True})
        assert stored_bytes() == len(data) + 3
        reading = client.read("c", stream=True)
        emulator.delete("gs://bucket/c")
        assert reading.content == data + data + b"end"
        client.stat("c")  # On the same connection, so the read is over.
        assert stored_bytes() == 0
