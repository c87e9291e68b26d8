"""How one emulator is set up, and where it keeps its own files."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from tfckpt_hooks.testing._checks import check_choice, check_number

HOST = "127.0.0.1"
# No bucket's name starts with an underscore, so this cannot collide with the XML API's paths.
CONTROL_PATH = "/_emulator/"
CONSUMED_DESTINATION = ("replaced", "billed", "deleted", "deleted_first", "refused")


@dataclass(frozen=True)
class Settings:
    folder: str
    port: int = 0
    name_interval: float = 1.0
    page_size: int = 1000
    requester_pays: bool = False
    tokens: list[str] | None = None
    soft_delete_seconds: float = 0
    versioning: bool = False
    autoclass: bool = False
    hierarchical: bool = False
    default_hold: bool = False
    consumed_destination: str = "replaced"

    def __post_init__(self) -> None:
        check_number("port", self.port, 0, 65535, whole=True)
        check_number("name_interval", self.name_interval, 0)
        check_number("page_size", self.page_size, 1, whole=True)
        check_number("soft_delete_seconds", self.soft_delete_seconds, 0)
        check_choice("consumed_destination", self.consumed_destination, CONSUMED_DESTINATION)
        if self.hierarchical and (self.versioning or self.default_hold):
            raise ValueError("A hierarchical bucket has neither versioning nor holds")
        if not all(isinstance(token, str) and token for token in self.tokens or ()):
            raise ValueError("tokens must be non-empty strings")

    @property
    def private_folder(self) -> Path:
        return Path(self.folder, ".emulator")

    @property
    def certificate(self) -> Path:
        return self.private_folder / "certificate.pem"
