"""The part of a task that makes it a repository task: where the agent works, and how the work is tested.

The snapshot is the repository's files as the agent first sees them.
"""

import base64
from typing import Annotated, Self

import orjson
import xxhash
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

SYSTEM_FOLDERS = ("/", "/bin", "/dev", "/etc", "/lib", "/logs", "/proc", "/tests", "/tmp", "/usr")


def _stays_inside(path: str) -> str:
    """Return the path if it is relative and has no empty, `.`, `..` or `.git` part. Otherwise raise `ValueError`."""
    if "\0" in path or any(part.lower() in ("", ".", "..", ".git") for part in path.split("/")):
        raise ValueError(f"{path!r} must be a relative path, without .. or .git")
    return path


def _is_plain_path(path: str) -> str:
    _stays_inside(path.removeprefix("/"))
    return path


def _is_task_folder(path: str) -> str:
    """Validate a `workdir`: an absolute path that is not a system folder. Return it without a trailing slash."""
    if path in SYSTEM_FOLDERS or not path.startswith("/") or ":" in path:
        raise ValueError(f"{path!r} must be an absolute path of a folder that holds only the task's files")
    return "/" + _stays_inside(path[1:].rstrip("/"))


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)


class Blob(_Part):
    """A file that is not text, or that can be executed."""

    base64: str = Field(pattern=r"^(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$")
    executable: bool = False


User = Annotated[str, Field(pattern=r"^\w[\w.:-]*$")]
"""A user of the image, by name or number. If none is given, the image's own runs the commands."""
Variables = dict[str, str]
"""Environment variables. A value `${NAME}` or `${NAME:-default}` is the worker's, if `sandbox.pass_env` lists it."""
Files = dict[Annotated[str, AfterValidator(_stays_inside)], str | Blob]


def content_of(file: str | Blob) -> bytes:
    """The bytes of a file, whether it is given as text or as a `Blob`."""
    return file.encode() if isinstance(file, str) else base64.b64decode(file.base64)


class Commit(_Part):
    """A git commit to take the repository's files from."""

    url: str = Field(pattern=r"^[^-]")
    """A folder or an address that git can fetch from."""
    sha: str = Field(pattern=r"^[0-9a-f]{40}$")


class HealthCheck(_Part):
    """A command that must succeed before the agent or the tests start. Its fields mean what Docker's do."""

    command: str
    interval_s: float = Field(5, ge=0, le=3600)
    timeout_s: float = Field(30, gt=0, le=3600)
    start_period_s: float = Field(0, ge=0, le=3600)
    start_interval_s: float = Field(5, ge=0, le=3600)
    retries: int = Field(3, ge=1, le=10_000)


class Verifier(_Part):
    """The hidden tests. None of this is in the sandbox until the agent has finished."""

    module: str | None = Field(None, pattern=r"^\w+(\.\w+)*$")
    """The Python module in which the `call` expressions of the task's `tests` are evaluated."""
    command: str | None = None
    """A shell command that runs the tests."""
    files: Files = {}
    """Files written over the agent's work before the tests run."""
    patch: str = ""
    """A diff against the snapshot. The patched files overwrite the agent's versions of them."""
    mounted: Files = {}
    """Files put under /tests."""
    must_pass: list[str] = []
    """Tests that have to pass. If none is named, the command writes the reward to /logs/verifier/reward.txt."""
    must_not_fail: list[str] = []
    """Tests that have to pass or be skipped."""
    expected: dict[str, str] = {}
    """Instead of those lists, the status that pytest must report for each test, by R2E-Gym's names."""
    by_exit_code: bool = False
    """Instead of those lists, the command passes if it exits with 0."""
    log_parser: str | None = Field(None, pattern=r"^parse_log_\w+$")
    """The parser of SWE-bench that reads the command's output. The verdict is then SWE-bench's."""
    version: str = ""
    """The project's version, which a few of those parsers need."""
    fail_only: bool = False
    """That parser reports only failures, so a test that it does not mention has passed."""
    in_image: bool = False
    """The tests run in the image's own `workdir`, with its git history, and not in the snapshot."""
    user: User | None = None
    env: Variables = {}
    network: bool = False
    """The command may use the network, if `sandbox.grading_network` allows it."""
    timeout_s: float = Field(600, gt=0, le=86_400)

    @model_validator(mode="after")
    def _runs_one_way(self) -> Self:
        if self.module and self.command:
            raise ValueError("give either a module or a command")
        if sum(map(bool, (self.must_pass, self.expected, self.by_exit_code))) > 1:
            raise ValueError("give only one of must_pass, expected and by_exit_code")
        return self


class Repository(_Part):
    """A task's repository: the snapshot that the agent starts from, its environment and its hidden tests."""

    files: Files = {}
    """Files by path. They are the whole snapshot, or are written over the files from the commit or the image."""
    commit: Commit | None = None
    tarball: str | None = Field(None, pattern=r"^[0-9a-f]{64}$")
    """The SHA-256 of an archive to use instead of a commit: `snapshots/<SHA-256>.tar.gz`, beside the task file."""
    patch: str = ""
    """A diff that is applied last, for example to introduce the task's bug. The agent sees only the patched files."""
    requirements: list[Annotated[str, Field(pattern=r"^[A-Za-z0-9][\w.-]*==[\w.!+-]+$")]] = Field([], max_length=2000)
    """Every Python package that the task needs, as `name==version`. They get a virtual environment of their own."""
    image: str | None = Field(None, pattern=r"^\w[\w./:@-]*$")
    """Commands run in a container of this image. Without a commit, the snapshot is the image's files in `workdir`."""
    build: Files = {}
    """A Dockerfile and the files that it needs, from which to build an image instead of naming one in `image`."""
    workdir: Annotated[str, AfterValidator(_is_task_folder)] = "/repo"
    """The snapshot's path in the sandbox. Only changes below this folder are graded."""
    setup: str = ""
    """Shell code that runs before every command, such as activating an environment."""
    env: Variables = {}
    user: User | None = None
    hidden: list[Annotated[str, AfterValidator(_is_plain_path)]] = []
    """Paths that only the tests see. A relative one is left out of the snapshot, and an absolute one is emptied."""
    in_image: bool = False
    """The agent works in the image as it is, with any git history, and its whole container is graded."""
    runs_entrypoint: bool = False
    """The image's ENTRYPOINT is started with the container."""
    health_check: HealthCheck | None = None
    network: bool = False
    """The agent may use the network, if `sandbox.agent_network` allows it."""
    memory_mb: int | None = Field(None, ge=64)
    disk_mb: int | None = Field(None, ge=1)
    cpus: float | None = Field(None, gt=0)
    timeout_s: float | None = Field(None, gt=0)
    """How long the agent's tools may take, if that is less than `agent.timeout_s`."""
    verifier: Verifier = Verifier()
    solution_env: Variables = {}
    solution_files: Files = {}
    """Files put under /solution while the task's `solution` runs, if that is a shell script."""

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if self.tarball and self.commit:
            raise ValueError("give either a tarball or a commit")
        if self.requirements and self.needs_container:
            raise ValueError("requirements are for tasks without an image; install them in the image")
        is_changed = self.commit or self.tarball or self.patch or (self.files and not self.in_image)
        if (self.in_image or self.verifier.in_image) and (is_changed or not self.needs_container):
            raise ValueError("in_image needs an image, and no commit, tarball or patch")
        if (self.user or self.verifier.user or self.runs_entrypoint) and not self.needs_container:
            raise ValueError("a user or an entrypoint needs an image")
        return self

    @property
    def needs_container(self) -> bool:
        return bool(self.image or self.build)

    def image_name(self) -> str:
        """The name of the image, or the one that it gets when it is built."""
        if self.image:
            return self.image
        build = orjson.dumps(self.model_dump(mode="json", include={"build"}), option=orjson.OPT_SORT_KEYS)
        return f"localhost/swe-events:{xxhash.xxh3_128_hexdigest(build)}"
