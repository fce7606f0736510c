"""The store: that it answers, does all that a run asks of it, and holds this run or none."""

import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import anyio

from swe_events.config import Config
from swe_events.doctor.blocking import in_thread
from swe_events.doctor.findings import Check, Findings
from swe_events.errors import RunError, one_line
from swe_events.store import Store, StoreUnavailable, open_store
from swe_events.store.folder import FolderStore
from swe_events.store.identity import find_identity
from swe_events.weights.chain import latest_version, path_to

_PERMISSIONS = "let this user list, get, put and delete under store.url"


async def check_store(config: Config, findings: Findings) -> None:
    with findings.check("reach", "check store.url, store.endpoint_url and the network") as check:
        store = await in_thread(lambda: open_store(config))
        await in_thread(store.check)
        check.ok(store.url)
    if check.has_failed:
        findings.skip("the store cannot be reached", "write", "run")
        return
    # Not even Ctrl-C comes between writing the trial object and removing it. A new server's first write is slow.
    with anyio.CancelScope(shield=True), findings.check("write", _PERMISSIONS, slowness=3) as check:
        await in_thread(lambda: _try_writing(store))
        check.ok("writes, reads a range, writes only if absent, and deletes")
    with findings.check("run", "check that store.url is this run's store") as check:
        await in_thread(lambda: _check_run(config, store, check))


def _try_writing(real: Store) -> None:
    """Under a key that no service reads."""
    key, first, second = f"doctor-{secrets.token_hex(8)}", secrets.token_bytes(64), secrets.token_bytes(64)
    with _without_creating(real) as store:
        with _refusal_of("a write", real):
            store.put(key, first)
        try:
            with _refusal_of("a read", real):
                if store.get(key, 8, 24) != first[8:24]:
                    raise RunError("the store returns other bytes than were written; use one that honours Range")
            with _refusal_of("a conditional write", real, "use an S3 server that honours If-None-Match, or a folder"):
                if store.put_if_absent(key, second) or store.get(key) != first:
                    raise RunError(
                        "the store overwrites an object in spite of If-None-Match, so a version could change; "
                        "use an S3 server with conditional writes, and no proxy that drops the header"
                    )
        finally:
            with _refusal_of(f"to delete {key}", real):
                store.delete(key)


@contextmanager
def _without_creating(store: Store) -> Iterator[Store]:
    """A folder that does not exist yet is tried where it would be made."""
    if not isinstance(store, FolderStore) or (root := Path(store.url)).exists():
        yield store
        return
    with _refusal_of("a write", store):
        scratch = tempfile.TemporaryDirectory(prefix=".doctor-", dir=next(up for up in root.parents if up.exists()))
    with scratch as folder:
        yield FolderStore(Path(folder))


@contextmanager
def _refusal_of(action: str, store: Store, cure: str = _PERMISSIONS) -> Iterator[None]:
    try:
        yield
    except (StoreUnavailable, OSError) as error:
        reason = one_line(error.__cause__ or error, 200)
        raise RunError(f"the store at {store.url} refuses {action} ({reason}); {cure}") from error


def _check_run(config: Config, store: Store, check: Check) -> None:
    identity, version = find_identity(store), latest_version(store)
    if identity is None and version is not None:
        check.fail("it holds versions, but no run.json", "restore run.json, or give this run an empty store.url")
    elif identity is None:
        check.ok("it holds no run yet")
    elif config.name not in (None, identity.name):
        check.fail(f'it holds the run "{identity.name}", not "{config.name}"', "give each run its own store.url")
    elif version is None:
        check.ok(f'it holds the run "{identity.name}", with no version yet')
    else:
        # What a new node would read.
        for blob in (blob for link in path_to(store, version) for blob in link.blobs()[:1]):
            if store.size(blob.key) != blob.size:
                check.fail(
                    f"version {version} needs {blob.key}, which is missing or cut short",
                    "restore it, and keep the bucket's lifecycle rules off this prefix",
                )
                return
        check.ok(f'it holds the run "{identity.name}", at version {version}')
