"""Finds the credentials and the client certificate, as Google's own clients do."""

from __future__ import annotations

import os
import ssl
from typing import Any

import google.auth
import google.auth.credentials
import google.auth.exceptions
import google.auth.transport.mtls
from google.auth.transport.requests import AuthorizedSession

from tfckpt_hooks.errors import StoreError
from tfckpt_hooks.storage.remedies import SIGN_IN, redact

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]


def find_credentials(public: bool) -> Any:
    """Returns the default credentials. If the bucket may be `public`, having none is no error."""
    if emulator_address():
        return google.auth.credentials.AnonymousCredentials()
    try:
        return google.auth.default(scopes=_SCOPES)[0]
    except (google.auth.exceptions.GoogleAuthError, OSError, ValueError, AttributeError) as error:
        if public and not os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
            return google.auth.credentials.AnonymousCredentials()
        raise StoreError(
            f"No Google credentials were found ({redact(error)}). {SIGN_IN}."
        ) from None


def find_client_certificate() -> ssl.SSLContext | None:
    """Returns a TLS context that presents the certificate, if mutual TLS is set up."""
    # A recent google-auth also turns it on by itself for a workload's certificate.
    by_itself = getattr(google.auth.transport.mtls, "should_use_client_cert", bool)
    asked = os.environ.get("GOOGLE_API_USE_CLIENT_CERTIFICATE", "").lower() == "true"
    try:
        if emulator_address() or not (asked or by_itself()):
            return None
        with AuthorizedSession(google.auth.credentials.AnonymousCredentials()) as session:
            session.configure_mtls_channel()
            options = session.get_adapter("https://").poolmanager.connection_pool_kw
    except (google.auth.exceptions.GoogleAuthError, ValueError) as error:
        raise StoreError(
            f"The client certificate cannot be loaded ({redact(error)}). Mend it, or set "
            "GOOGLE_API_USE_CLIENT_CERTIFICATE=false."
        ) from None
    context: ssl.SSLContext | None = options.get("ssl_context")
    return context


def emulator_address() -> str | None:
    address = os.environ.get("STORAGE_EMULATOR_HOST", "").rstrip("/")
    return f"http://{address}" if address and "://" not in address else address or None
