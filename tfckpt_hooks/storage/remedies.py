"""Failures that no retry can heal, and what to do about each."""

from __future__ import annotations

import re
from typing import Mapping

SIGN_IN = "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS"
# An access token, or a proxy's password.
_SECRET = re.compile(r"(Bearer\s+|ya29\.)[\w.~+/=-]+|(?<=//)[^/@ ]+(?=@)")
_PROXY = "The proxy wants a login. Put it in HTTPS_PROXY, as http://USER:PASSWORD@HOST:PORT"
CONNECTION = {
    "CERTIFICATE_VERIFY_FAILED|certificate verify failed|hostname .* doesn't match": (
        "The server's certificate is not trusted. Check this machine's clock; behind a proxy "
        "that inspects TLS, set REQUESTS_CA_BUNDLE to its CA file"
    ),
    "suitable TLS CA certificate bundle|NO_CERTIFICATE_OR_CRL_FOUND|X509.*PEM lib": (
        "Point REQUESTS_CA_BUNDLE and CURL_CA_BUNDLE at a CA file, or unset them"
    ),
    "Tunnel connection failed: 407": _PROXY,
    "Invalid(Proxy)?URL|(Invalid|Missing)Schema|LocationParseError|ProxySchemeUnknown": (
        "Correct the address in STORAGE_EMULATOR_HOST or HTTPS_PROXY"
    ),
}
TOKEN = {
    **CONNECTION,
    "invalid_(grant|client|scope|rapt)|unauthorized_client|access_denied|deleted_client"
    "|Reauthentication|do not contain the necessary fields": (
        "Run `gcloud auth application-default login` again, or use a new key file"
    ),
    "service-accounts/.*Status: 404": (
        f"This machine has no service account, and nobody is signed in. {SIGN_IN}. In Colab, call "
        "google.colab.auth.authenticate_user()"
    ),
}
REFUSAL = {
    "^HTTP 407": _PROXY,
    "insufficientPermissions|SCOPE_INSUFFICIENT|authentication scopes|scope.s. are not auth": (
        "This VM's access scope does not allow it, whatever its roles. Give the VM the scope "
        "cloud-platform or storage-rw"
    ),
    r"objectUnderActiveHold|\b(temporary|event-based|active) hold\b": (
        "The object is under a hold. Release it with `gcloud storage objects update URL "
        "--no-temporary-hold --no-event-based-hold`"
    ),
    "retentionPolicyNotMet|retention policy|object retention": (
        "A retention policy protects the object. A run must replace and delete objects, so keep "
        "it in a bucket without one"
    ),
    "accountDisabled|UserProjectAccountProblem|billing (account|is)": (
        "Billing is off for the project that pays. Turn it on"
    ),
    "vpcServiceControls": "VPC Service Controls refuse it. Run inside the bucket's perimeter",
    "Cloud KMS": "Enable the bucket's Cloud KMS key, and let the storage service agent use it",
    "orgPolicy": "An organisation policy refuses it. Use a bucket that the policy allows",
    "zonal bucket|rapid storage": "A zonal bucket cannot join objects. Use a regional one",
    "^HTTP 400.*(requester.?pays|user.?project)": (
        "Set user_project (--user-project) to the project that pays"
    ),
}


def redact(text: object, token: str = "") -> str:
    """Returns the text as one short line, without secrets."""
    line = " ".join(str(text).split())
    return _SECRET.sub("<token>", line.replace(token, "<token>") if token else line)[:400]


def look_up(remedies: Mapping[str, str], text: str) -> str | None:
    found = (remedy for sign, remedy in remedies.items() if re.search(sign, text, re.I | re.S))
    return next(found, None)
