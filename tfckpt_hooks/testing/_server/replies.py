"""Replies and errors, shaped as Cloud Storage shapes them."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from html import escape
from typing import Iterable

# Status: the JSON API's reason and the XML API's code.
_ERROR_NAMES = {
    400: ("invalid", "InvalidArgument"),
    401: ("authError", "AuthenticationRequired"),
    403: ("forbidden", "AccessDenied"),
    404: ("notFound", "NoSuchKey"),
    405: ("methodNotAllowed", "MethodNotAllowed"),
    408: ("requestTimeout", "RequestTimeout"),
    409: ("conflict", "Conflict"),
    410: ("gone", "Gone"),
    412: ("conditionNotMet", "PreconditionFailed"),
    416: ("requestedRangeNotSatisfiable", "InvalidRange"),
    429: ("rateLimitExceeded", "SlowDown"),
    499: ("clientClosedRequest", "ClientClosedRequest"),
}
_BACKEND_ERROR = ("backendError", "InternalError")


@dataclass
class Reply:
    status: int
    headers: dict[str, str] = field(default_factory=dict)
    chunks: Iterable[bytes] = ()
    length: int = 0


def text_reply(text: str, content_type: str, status: int = 200) -> Reply:
    body = text.encode()
    return Reply(status, {"Content-Type": f"{content_type}; charset=UTF-8"}, [body], len(body))


def json_reply(document: object, status: int = 200) -> Reply:
    return text_reply(json.dumps(document), "application/json", status)


def xml_reply(root: str, children: dict[str, str], status: int = 200) -> Reply:
    namespace = ' xmlns="http://s3.amazonaws.com/doc/2006-03-01/"' if status < 400 else ""
    inner = "".join(f"<{tag}>{escape(text)}</{tag}>" for tag, text in children.items())
    document = f"<?xml version='1.0' encoding='UTF-8'?><{root}{namespace}>{inner}</{root}>"
    return text_reply(document, "application/xml", status)


class ApiError(Exception):
    """A request that is answered with an error status. `reason` overrides the status's usual."""

    def __init__(self, status: int, message: str, reason: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.reason = reason

    def reply(self, *, xml: bool = False) -> Reply:
        message = str(self)
        if self.status in (502, 504):  # These come from Google's front end, not from the API.
            page = f"<!DOCTYPE html><title>Error {self.status}</title><p>{escape(message)}"
            return text_reply(page, "text/html", self.status)
        reason, code = _ERROR_NAMES.get(self.status, _BACKEND_ERROR)
        if xml:
            fields = {"Code": self.reason or code, "Message": message, "Details": message}
            return xml_reply("Error", fields, self.status)
        detail = {"message": message, "domain": "global", "reason": self.reason or reason}
        error = {"code": self.status, "message": message, "errors": [detail]}
        return json_reply({"error": error}, self.status)
