"""Bearer tokens. The admin key guards the `node` service's routes, and an engine's pause and weight routes."""

import os
import secrets
from collections.abc import Mapping

from swe_events.files import cache_folder
from swe_events.store.folder import FolderStore

ENGINE_KEY = "SWE_EVENTS_ENGINE_KEY"
"""The environment variable with the token for an engine's other routes. If it is unset, they are open."""


def admin_key() -> str:
    """Return `SGLANG_ADMIN_API_KEY`, or else a generated key that this user's processes on this machine share."""
    key = os.environ.get("SGLANG_ADMIN_API_KEY")
    if key:
        return key
    folder = cache_folder() / "secrets"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    store = FolderStore(folder)
    store.put_if_absent("admin-key", secrets.token_hex(24).encode())
    return store.get("admin-key").decode()


def has_bearer_token(headers: Mapping[str, str], key: str) -> bool:
    """Whether a request's `Authorization` header holds this bearer token, compared in constant time."""
    return secrets.compare_digest(headers.get("authorization", "").encode(), f"Bearer {key}".encode())
