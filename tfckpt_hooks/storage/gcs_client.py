"""google-cloud-storage's client, set to send everything through a GcsSession."""

from __future__ import annotations

import os
import warnings
from typing import Any

import google.auth.credentials
import google.auth.exceptions

from tfckpt_hooks.errors import StoreError
from tfckpt_hooks.storage.credentials import emulator_address, find_credentials
from tfckpt_hooks.storage.gcs_session import GcsSession

with warnings.catch_warnings():
    warnings.simplefilter("ignore", FutureWarning)  # It urges a Python that TensorFlow 2 lacks.
    from google.cloud import storage


class GcsClient(storage.Client):  # type: ignore[misc]
    """Finds the endpoint, and words the calls that carry no data.

    The library never retries here, in any release, since the session's errors are not of the types
    that it retries. It gets no credentials, or it would ask the metadata server about them at once.
    """

    def __init__(
        self,
        stall_timeout: float,
        connections: int,
        user_project: str | None,
        credentials: Any = None,
        public: bool = False,
    ) -> None:
        credentials = credentials or find_credentials(public)
        self.session = GcsSession(stall_timeout, connections, user_project, credentials, public)
        # Early releases know no override, and later ones want a scheme in the emulator's address.
        endpoint = emulator_address() or os.environ.get("API_ENDPOINT_OVERRIDE")
        try:
            super().__init__(
                project=None,
                credentials=google.auth.credentials.AnonymousCredentials(),
                _http=self.session,
                client_options={"api_endpoint": endpoint},
            )
            self.endpoint: str = self._connection.build_api_url("").rpartition("/storage/v1")[0]
        except (google.auth.exceptions.GoogleAuthError, ValueError) as error:
            raise StoreError(f"No endpoint fits Google's settings: {error}") from None
        self._bucket_metadata_cache = None  # Recent releases fill it from threads, for telemetry.
