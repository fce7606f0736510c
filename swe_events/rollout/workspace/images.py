"""Container images on this machine: each is pulled or built once, and removed when they outgrow their disk budget.

Only images that a worker has fetched are ever removed. Each has a record in the cache, whose time is its last use.
"""

import fcntl
import re
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

import orjson
import structlog
import xxhash
from pydantic import BaseModel

from swe_events.config.task_settings import SandboxConfig
from swe_events.events.repository import Files, Repository, content_of
from swe_events.files import cache_folder, write_text
from swe_events.rollout.workspace.changes import apply_changes, as_changes, remove_tree
from swe_events.rollout.workspace.folders import WorkspaceFolder
from swe_events.rollout.workspace.host import ProgramFailed, call, container_engine

log = structlog.get_logger(__name__)

REMEMBERED_S = 60
"""For this long a worker does not ask the engine about an image again."""
KEPT_S = 600
"""An image that was used this recently is not removed, as a worker may be about to start it."""
_FROM = re.compile(r"(?im)^(\s*FROM\s+(?:--\S+\s+)*)([^\s$]+)(?=\s|$)")
_STAGE = re.compile(r"(?im)^\s*FROM\s.*\sAS\s+(\S+)")


class Image(NamedTuple):
    """An image that is ready to run."""

    id: str
    """Its id rather than its tag, since a tag can move to another image."""
    user: str = ""
    entrypoint: tuple[str, ...] = ()
    size: int = 0

    @property
    def key(self) -> str:
        """The start of the names of the snapshots that are made from it."""
        return digest(self.id)


class _Record(BaseModel):
    """An image that a worker has fetched."""

    version: Literal[1] = 1
    name: str
    key: str
    size: int


_remembered: dict[tuple[str, str], tuple[float, Image]] = {}


def snapshots_folder() -> Path:
    return cache_folder() / "snapshots-v1"


def digest(content: object) -> str:
    return xxhash.xxh3_128_hexdigest(orjson.dumps(content, option=orjson.OPT_SORT_KEYS))


def qualified(name: str) -> str:
    """An image's name with its registry, as Docker reads it. Podman refuses to guess one."""
    first, slash, _ = name.partition("/")
    if slash and ("." in first or ":" in first or first == "localhost"):
        return name
    return f"docker.io/{name}" if slash else f"docker.io/library/{name}"


class EngineImages:
    """The images of Podman or Docker. Every method blocks."""

    def __init__(self, config: SandboxConfig) -> None:
        self._config = config
        self._records = cache_folder() / "images-v1"

    def fetch(self, repository: Repository) -> Image:
        """The repository's image, which is pulled or built first if the engine does not have it."""
        name = repository.image_name()
        seen_at, image = _remembered.get((self._engine, name), (0, None))
        if image is None or time.monotonic() > seen_at + REMEMBERED_S:
            image = self._find(name) or self._fetch_once(name, repository.build)
            _remembered[self._engine, name] = time.monotonic(), image
            if self._record_path(name).exists():
                self._record_path(name).touch()
        return image

    def copy_out(self, image: Image, workdir: str, folder: Path) -> None:
        """Copy the image's `workdir` into `folder`. Copies nothing if the image has no such folder."""
        scratch = WorkspaceFolder()
        scratch.at_removal([self._engine, "rm", "--force", "--volumes", scratch.name])
        try:
            call([self._engine, "create", "--name", scratch.name, "--network=none", "--entrypoint=sh", image.id])
            call([self._engine, "cp", f"{scratch.name}:{workdir}/.", folder])
        except ProgramFailed as error:
            if not any(words in str(error).lower() for words in ("no such", "could not find", "not be found")):
                raise
        finally:
            scratch.remove()

    @property
    def _engine(self) -> str:
        return container_engine(self._config)

    def _record_path(self, name: str) -> Path:
        return self._records / f"{digest([Path(self._engine).name, name])}.json"

    def _find(self, name: str) -> Image | None:
        try:
            [found] = orjson.loads(call([self._engine, "image", "inspect", name]))
        except ProgramFailed:
            return None
        settings = found.get("Config") or {}
        return Image(found["Id"], settings.get("User") or "", tuple(settings.get("Entrypoint") or ()), found["Size"])

    def _fetch_once(self, name: str, build: Files) -> Image:
        """Pull or build an image, unless another worker of this machine does so first."""
        self._records.mkdir(parents=True, exist_ok=True)
        with self._record_path(name).with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if image := self._find(name):
                return image
            log.info("fetching an image", image=name)
            if build and name.startswith("localhost/swe-events:"):
                self._build(name, build)
            else:
                call([self._engine, "pull", "--quiet", qualified(name)])
            image = self._find(qualified(name))
            if image is None:
                raise ProgramFailed(f"the image {name} was fetched, but is not there")
            record = _Record(name=qualified(name), key=image.key, size=image.size)
            write_text(self._record_path(name), record.model_dump_json())
        self._evict()
        return image

    def _build(self, name: str, context: Files) -> None:
        dockerfile = content_of(context.get("Dockerfile", "")).decode(errors="replace")
        stages = {"scratch", *map(str.lower, _STAGE.findall(dockerfile))}

        def with_registry(line: re.Match[str]) -> str:
            return line[0] if line[2].lower() in stages or self._find(line[2]) else line[1] + qualified(line[2])

        # Docker's format, as OCI's has no SHELL. Layers kept for later builds would escape the disk budget.
        options = ["--format=docker", "--layers=false"] if Path(self._engine).name == "podman" else []
        options += ["--network=host"] if self._config.container_network == "host" else []
        with tempfile.TemporaryDirectory(prefix="swe-events-build-") as folder:
            apply_changes(as_changes(context | {"Dockerfile": _FROM.sub(with_registry, dockerfile)}), Path(folder))
            call([self._engine, "build", "--quiet", *options, "--tag", name, folder])

    def _evict(self) -> None:
        """Remove the least recently used images, with their snapshots, until the rest are within the budget."""
        with (self._records / "eviction.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            paths = sorted(self._records.glob("*.json"), key=lambda path: path.stat().st_mtime)
            records = {path: _Record.model_validate_json(path.read_bytes()) for path in paths}
            excess = sum(record.size for record in records.values()) - self._config.image_disk_gb * 1e9
            for path, record in records.items():
                if excess <= 0 or path.stat().st_mtime > time.time() - KEPT_S:
                    break
                with suppress(ProgramFailed):  # A container uses it.
                    if self._find(record.name):
                        call([self._engine, "rmi", record.name])
                    log.info("removed an image", image=record.name)
                    path.unlink()
                    excess -= record.size
                    for snapshot in snapshots_folder().glob(f"{record.key}-*"):
                        remove_tree(snapshot.rename(snapshot.with_suffix(".partial")))
