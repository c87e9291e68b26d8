"""A large copy takes several rewrite calls, each of which gives a token for the next."""

import contextlib
from urllib.parse import parse_qs, urlsplit

import pytest

from tests.storage.support import retrying, scripted_server
from tfckpt_hooks.errors import RetriesExhausted
from tfckpt_hooks.storage.gcs import GcsStore
from tfckpt_hooks.storage.gcs_client import GcsClient
from tfckpt_hooks.storage.store import ABSENT, ObjectInfo


@pytest.fixture
def copy(monkeypatch):
    """Copies in five calls. `failures` has a status for some requests, counted from one."""

    def copy(failures, asked):
        def answer(request):
            token = int(parse_qs(urlsplit(request.path).query).get("rewriteToken", [0])[0])
            asked.append(token)
            if len(asked) in failures:
                return failures[len(asked)], {}, {}
            if token < 4:
                return 200, {}, {"done": False, "rewriteToken": str(token + 1)}
            return 200, {}, {"done": True, "resource": {"name": "b", "generation": "8"}}

        with scripted_server(answer) as url:
            monkeypatch.setenv("STORAGE_EMULATOR_HOST", url)
            store = retrying(GcsStore("bucket", "", GcsClient(30, 1, None)), max_attempts=3)
            with contextlib.closing(store):
                return store.copy_from("b", "gs://other/a", ObjectInfo("a", 9, 7, 0, 0), ABSENT)

    return copy


@pytest.mark.parametrize(
    ("failures", "tokens"),
    [
        ({4: 503, 8: 503}, [0, 1, 2, 3, 3, 4]),
        ({2: 503, 4: 429, 6: 503, 8: 503}, [0, 1, 1, 2, 2, 3, 3, 4, 4]),
        ({3: 503, 4: 410}, [0, 1, 2, 2, 0, 1, 2, 3, 4]),
    ],
)
def test_a_copy_goes_on_from_its_token_unless_that_has_expired(copy, failures, tokens):
    asked = []
    assert (copy(failures, asked).generation, asked) == (8, tokens)


def test_a_copy_that_gets_no_further_gives_up(copy):
    asked = []
    with pytest.raises(RetriesExhausted):
        copy(dict.fromkeys(range(3, 99), 503), asked)
    assert asked == [0, 1, 2, 2, 2]
