"""Build and cache a task's snapshot: the repository's starting files, in one git commit with no history."""

import fcntl
import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from swe_events.config import Config
from swe_events.errors import RunError
from swe_events.events.repository import Commit, Repository
from swe_events.rollout.workspace.changes import apply_changes, as_changes, remove_tree
from swe_events.rollout.workspace.environments import environment_for
from swe_events.rollout.workspace.host import call, git, installed
from swe_events.rollout.workspace.images import EngineImages, Image, digest, snapshots_folder
from swe_events.rollout.workspace.pods import PodImages
from swe_events.store import open_store
from swe_events.tasks import tarballs
from swe_events.tasks.sandbox import SandboxError


@dataclass(frozen=True)
class RepoSnapshot:
    """A task's starting state: the cached folder of its files, and its image and virtual environment, if any."""

    folder: Path
    image: Image | None
    environment: Path | None = None
    """The virtual environment with the repository's requirements."""

    def copy_to(self, target: Path) -> None:
        shutil.copytree(self.folder, target, symlinks=True)


def snapshot_of(repository: Repository | None, config: Config) -> RepoSnapshot:
    """The repository's snapshot, built if it is not cached. Blocks for as long as a fetch or a build takes."""
    if repository is None:
        return RepoSnapshot(_cached("empty", lambda _: None), image=None)
    images = PodImages(config.sandbox) if config.sandbox.runtime == "kubernetes" else EngineImages(config.sandbox)
    image = images.fetch(repository) if repository.needs_container else None
    environment = environment_for(repository.requirements) if repository.requirements else None
    unpacked = _unpacked(repository.tarball, config) if repository.tarball else None

    def make(folder: Path) -> None:
        if repository.commit:
            _check_out(repository.commit, folder)
        elif unpacked:  # Use hard links, so that tasks from the same tarball share disk space.
            shutil.copytree(unpacked, folder, symlinks=True, copy_function=os.link, dirs_exist_ok=True)
        elif image:
            images.copy_out(image, repository.workdir, folder)
            call(["chmod", "-R", "u+rwX", folder])  # The image may have files that only root can read.
        for parent, folders, files in os.walk(folder):
            if ".git" in folders + files:
                remove_tree(Path(parent, ".git"))
        apply_changes(as_changes(repository.files), folder)
        git(folder, "init", "--quiet", "--template=", "--initial-branch=main")
        if repository.patch:
            git(folder, "apply", "--whitespace=nowarn", "-", given=repository.patch.encode())
        apply_changes({path: None for path in repository.hidden if not path.startswith("/")}, folder)
        # After a patch, give all files one time, so that `ls -t` cannot show what it changed. In any case make them
        # older than now, so that an edit changes a file's time in whole seconds.
        _backdate(folder, tarballs.FILE_TIME if repository.patch else int(time.time()) - 2, bool(repository.patch))
        # A workspace's files have other inodes and change times, for which git would read them all again.
        git(folder, "config", "core.checkStat", "minimal")
        git(folder, "config", "core.trustctime", "false")
        # Commit git-ignored files too, unless they came from an image, where they are build outputs.
        from_image = image and not (repository.commit or unpacked)
        git(folder, "add", "--all", *([] if from_image else ["--force"]))
        git(folder, "-c", "gc.auto=0", "commit", "--quiet", "--allow-empty", "--message=Snapshot")
        git(folder, "repack", "-adqn")  # Pack .git into a few files, since a workspace may have to copy it.

    source = repository.model_dump(mode="json", include={"files", "commit", "workdir"})
    source |= repository.model_dump(include={"tarball", "patch", "hidden"}, exclude_defaults=True)
    name = f"{image.key}-{digest(source)}" if image else digest([source, None])
    return RepoSnapshot(_cached(name, make), image, environment)


def prefetch(repository: Repository, config: Config) -> None:
    """Get a task's image and snapshot ready, ahead of its episodes, which will report any failure."""
    with suppress(SandboxError, RunError, OSError):
        snapshot_of(repository, config)


def _unpacked(tarball: str, config: Config) -> Path:
    """The cached folder of the files in the tarball with this digest."""
    return _cached(f"{tarball}-files", lambda folder: tarballs.unpack(tarball, folder, open_store(config)))


def _backdate(folder: Path, latest: int, is_exact: bool) -> None:
    """Set the time of every file to `latest`, or unless `is_exact`, only of those that are newer."""
    for parent, folders, files in os.walk(folder):
        for path in (Path(parent, name) for name in folders + files):
            if is_exact or path.lstat().st_mtime > latest:
                os.utime(path, (latest, latest), follow_symlinks=False)


def _cached(name: str, make: Callable[[Path], None]) -> Path:
    """The cache's folder `name`. If it is missing, `make` fills it under a lock, and it appears only when complete."""
    folder = snapshots_folder() / name
    if folder.exists():
        return folder
    locks = snapshots_folder() / "locks"
    locks.mkdir(parents=True, exist_ok=True)
    with (locks / name[:2]).open("w") as lock:  # Build only once, though many episodes may ask at the same time.
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            partial = folder.with_suffix(".partial")
            remove_tree(partial)
            partial.mkdir()
            make(partial)
            partial.rename(folder)
    return folder


def _check_out(commit: Commit, folder: Path) -> None:
    git(folder, "init", "--quiet", "--template=")
    # Fetch with the user's own git settings, which may hold a proxy or credentials.
    fetch = [installed("git"), "fetch", "--quiet", "--depth=1", "--", commit.url, commit.sha]
    call(fetch, folder, env={**os.environ, "GIT_DIR": ".git", "GIT_TERMINAL_PROMPT": "0"})
    git(folder, "checkout", "--quiet", commit.sha)
