"""Points other processes' Cloud Storage clients at the emulator."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from tfckpt_hooks.operations.doctor import installed_tensorflow
from tfckpt_hooks.policy.versions import release
from tfckpt_hooks.testing._settings import HOST, Settings

# 2.2 ignores CURL_CA_BUNDLE and 2.12 honours it. Wrapping the releases between does no harm.
_HONOURS_CA_BUNDLE = (2, 12)
_BUILT_IN_CA_FILE = "/etc/ssl/certs/ca-certificates.crt"


def client_environment(settings: Settings, port: int) -> dict[str, str]:
    address = f"{HOST}:{port}"
    url = f"http://{address}"
    loopback = f"{HOST},localhost,::1"
    return {
        "STORAGE_EMULATOR_HOST": url,
        # TensorFlow's endpoints are fixed in its code, but its libcurl honours a proxy.
        "https_proxy": url,
        "HTTPS_PROXY": url,
        "no_proxy": loopback,
        "NO_PROXY": loopback,
        "no_grpc_proxy": loopback,
        "CURL_CA_BUNDLE": str(settings.certificate),
        "REQUESTS_CA_BUNDLE": str(settings.certificate),
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": settings.tokens[0] if settings.tokens else "emulator",
        "NO_GCE_CHECK": "true",
        # Old google-auth ignores NO_GCE_CHECK. Our 404 tells it that this is not Compute Engine.
        "GCE_METADATA_HOST": address,
        "GCE_METADATA_ROOT": address,
        "GCE_METADATA_IP": address,
    }


def trusting_command(argv: list[str], certificate: Path) -> list[str]:
    """Returns `argv`, made to see `certificate` as the system's CA file if TensorFlow needs it."""
    version = installed_tensorflow()
    if version is None or release(version) >= _HONOURS_CA_BUNDLE:
        return argv
    unshare = shutil.which("unshare")
    if unshare is None:
        raise RuntimeError(
            "This TensorFlow ignores CURL_CA_BUNDLE, so trusting the emulator takes a private "
            "mount namespace: install `unshare` (util-linux), or use TensorFlow 2.12 or later."
        )
    namespaces = ["--mount"] if os.geteuid() == 0 else ["--map-root-user", "--mount"]
    script = f'mount --bind "$0" {_BUILT_IN_CA_FILE} && exec "$@"'
    return [unshare, *namespaces, "sh", "-c", script, str(certificate), *argv]
