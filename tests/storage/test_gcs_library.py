"""google-cloud-storage does what it is asked once, and nothing by itself."""

import contextlib
import subprocess
import sys
import threading

import pytest

from tests.storage.support import TOKEN, FakeCredentials, put
from tfckpt_hooks.errors import TransientError
from tfckpt_hooks.storage.store import ABSENT
from tfckpt_hooks.testing import Fault, FaultPlan

pytestmark = pytest.mark.oldest_stack

CALLS = {
    "stat": lambda store, info: store.stat("absent"),
    "list": lambda store, info: store.list_page("", True, None),
    "copy": lambda store, info: store.copy("b", info, ABSENT),
    "delete": lambda store, info: store.delete("a", info.generation),
}


@pytest.mark.parametrize("action", [None, "error", "reset"])
@pytest.mark.parametrize("operation", CALLS)
def test_a_call_is_one_request_and_starts_no_thread(
    emulator, connect, monkeypatch, operation, action
):
    store, start, started = connect(), threading.Thread.start, set()
    info = put(store, "a")
    emulator.requests(clear=True)
    emulator.set_faults(action and FaultPlan(Fault(action, times=1)))
    monkeypatch.setattr(threading.Thread, "start", lambda t: (started.add(t.name), start(t)))
    with pytest.raises(TransientError) if action else contextlib.nullcontext():
        CALLS[operation](store, info)
    assert [request.operation for request in emulator.requests()] == [operation]
    assert started <= {"tfckpt-watchdog"}


def test_the_credentials_are_not_asked_for_their_universe(connect):
    class VmCredentials(FakeCredentials):
        @property
        def universe_domain(self):
            raise AssertionError("on a VM, this is a request to the metadata server")

    assert connect(credentials=VmCredentials(TOKEN)).stat("a") is None


def test_the_library_is_loaded_only_for_a_bucket_and_in_silence():
    program = (
        "import sys, tfckpt_hooks, tfckpt_hooks.cli.main\n"
        "assert 'google.cloud.storage' not in sys.modules\n"
        "import tfckpt_hooks.storage.gcs"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0 and "api_core" not in result.stderr, result.stderr
