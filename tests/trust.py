"""Lets the TensorFlow in the test process itself trust the emulator.

TensorFlow 2.2 reads one fixed CA file, so the certificate is mounted over it, in a mount namespace
of this process's own.
"""

import contextlib
import ctypes
import subprocess
from importlib import metadata

import pytest

_CA_FILE = "/etc/ssl/certs/ca-certificates.crt"
_CLONE_NEWNS = 0x20000
_has_namespace = False


def _needs_mount():
    try:
        return tuple(map(int, metadata.version("tensorflow").split(".")[:2])) < (2, 12)
    except metadata.PackageNotFoundError:
        return False


def prepare():
    """Must come before TensorFlow starts threads, which keep the namespace they were born in."""
    global _has_namespace
    if _needs_mount() and ctypes.CDLL(None).unshare(_CLONE_NEWNS) == 0:
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
        _has_namespace = True


@contextlib.contextmanager
def trusting(emulator):
    if not _needs_mount():
        yield
        return
    if not _has_namespace:
        pytest.skip("this TensorFlow needs a mount namespace to reach the emulator")
    certificate = emulator.environment()["CURL_CA_BUNDLE"]
    subprocess.run(["mount", "--bind", certificate, _CA_FILE], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", _CA_FILE], check=True)
