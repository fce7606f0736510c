"""Read Harbor task folders (`task.toml`), and folders in the older Terminal-Bench format (`task.yaml`).

Harbor is Terminal-Bench's framework for agent tasks. A folder holds one task's prompt, container, tests and solution.
"""

import base64
import os
import re
import shlex
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from swe_events.errors import RunError, one_line
from swe_events.events.repository import SYSTEM_FOLDERS
from swe_events.events.task import Task
from swe_events.files import read_text
from swe_events.tasks.formats.harbor_settings import refused_settings, repository_fields
from swe_events.tasks.formats.native import make_task

MAX_TEXT_BYTES = 1 << 20
MAX_FOLDER_BYTES = 256 << 20
_SETTINGS = ("task.toml", "task.yaml")
_USUAL_SERVICE_KEYS = {"build", "image", "container_name", "command", "environment", "volumes", "expose", "ports"}
_TERMINAL_BENCH_RUNNER = """bash /tests/run-tests.sh
if grep -q '<testcase' "$JUNIT_REPORT" && ! grep -qE '<(failure|error)[ >]' "$JUNIT_REPORT"
then echo 1; else echo 0; fi > /logs/verifier/reward.txt"""


def task_folders(root: Path) -> Iterator[Path]:
    """Yield the task folders at or under `root`, sorted. Hidden folders and a task's subfolders are not searched."""
    for folder, children, files in os.walk(root):
        is_task = any(name in files for name in _SETTINGS)
        children[:] = [] if is_task else sorted(name for name in children if not name.startswith("."))
        if is_task:
            yield Path(folder)


def harbor_task(folder: Path) -> Task:
    """Read one task folder, in either format. The folder's name is the task's id."""
    try:
        fields = _harbor(folder) if (folder / "task.toml").exists() else _terminal_bench(folder)
    except (ValueError, yaml.YAMLError, RecursionError, AttributeError, TypeError) as error:
        raise RunError(f"{folder}: its settings cannot be read ({one_line(error)}); fix them") from error
    return make_task(str(folder), {"id": folder.resolve().name} | fields)


def _harbor(folder: Path) -> dict[str, Any]:
    """Read the `Task` fields from a folder in Harbor's format."""
    settings = tomllib.loads(_text(folder / "task.toml"))
    environment = settings.get("environment", {})
    context = _files_in(folder / "environment")
    tests = _files_in(folder / "tests")
    solution = _files_in(folder / "solution")
    if refused := list(refused_settings(settings)):
        return _unsupported(folder, f"it sets {', '.join(refused)}")
    if any(name.startswith("docker-compose.") for name in context):
        return _unsupported(folder, "it needs Docker Compose")
    if "test.sh" not in tests:
        return _unsupported(folder, "it has no tests/test.sh")
    repository = repository_fields(settings)
    repository["verifier"] |= {"command": "bash /tests/test.sh", "mounted": tests}
    image = environment.get("docker_image")
    if image or "Dockerfile" in context:
        repository |= {"image": image} if image else {"build": context}
        repository |= _in_image(environment.get("workdir"), folder / "environment" / "Dockerfile")
    elif repository["user"] or repository["verifier"]["user"]:
        return _unsupported(folder, "it sets agent.user or verifier.user, but has no image")
    else:
        repository |= {"files": context, "workdir": environment.get("workdir") or "/app"}
    # Harbor puts the environment's files into a ready-made image that has no Dockerfile.
    if image and "Dockerfile" not in context and context:
        repository["files"] = context
    return {
        "prompt": _without_canary(_text(folder / "instruction.md")),
        "solution": _text(folder / "solution" / "solve.sh") if solution.pop("solve.sh", None) else None,
        "repository": repository | {"solution_files": solution},
    }


def _terminal_bench(folder: Path) -> dict[str, Any]:
    """Read the `Task` fields from a folder in the older Terminal-Bench format."""
    settings = yaml.safe_load(_text(folder / "task.yaml"))
    files = _files_in(folder)
    compose = yaml.safe_load(_text(folder / "docker-compose.yaml")) if "docker-compose.yaml" in files else {}
    if len(compose.get("services", ())) > 1:
        return _unsupported(folder, "it needs Docker Compose")
    service: dict[str, Any] = next(iter(compose.get("services", {}).values()), {})
    if refused := sorted(service.keys() - _USUAL_SERVICE_KEYS):
        return _unsupported(folder, f"its docker-compose.yaml sets {', '.join(refused)}")
    if not {"Dockerfile", "run-tests.sh"} <= files.keys() or settings.get("parser_name", "pytest") != "pytest":
        return _unsupported(folder, "it lacks a Dockerfile, or a run-tests.sh that runs pytest")
    hidden = ("task.yaml", "solution.", "run-tests.sh")
    return {
        "prompt": settings.get("instruction"),
        "solution": _text(folder / "solution.sh") if "solution.sh" in files else None,
        "repository": {
            "build": {path: file for path, file in files.items() if not path.startswith((*hidden, "tests/"))},
            **_in_image(None, folder / "Dockerfile"),
            "env": _compose_variables(service.get("environment") or {}),
            "network": True,
            "timeout_s": settings.get("max_agent_timeout_sec"),
            "verifier": {
                "command": _TERMINAL_BENCH_RUNNER,
                "mounted": _files_in(folder / "tests") | {"run-tests.sh": files["run-tests.sh"]},
                "env": {"TEST_DIR": "/tests"},
                "network": True,
                "timeout_s": settings.get("max_test_timeout_sec", 600),
            },
        },
    }


def _compose_variables(given: dict[str, Any] | list[str]) -> dict[str, str]:
    """A service's variables, except those that Terminal-Bench's own harness fills in."""
    pairs = given.items() if isinstance(given, dict) else (line.partition("=")[::2] for line in given)
    return {key: str(value) for key, value in pairs if "T_BENCH_" not in str(value)}


def _unsupported(folder: Path, reason: str) -> dict[str, Any]:
    """The fields of a placeholder for a task that cannot run here, so that `tasks check` can reject it and go on."""
    return {"prompt": str(folder), "repository": {}, "unsupported": reason}


def _in_image(workdir: str | None, dockerfile: Path) -> dict[str, Any]:
    """The fields of a task that is about a whole container. Commands start in `workdir`, or else in the image's."""
    start = Path("/")
    for step in re.findall(r"(?im)^\s*WORKDIR\s+(\S+)", _text(dockerfile) if dockerfile.exists() else ""):
        start /= step.strip("\"'")
    # The diff that is shown, and checked for cheating, is that of one folder.
    folder = os.path.normpath(workdir or start)
    return {
        "in_image": True,
        "runs_entrypoint": True,
        "workdir": "/app" if folder in SYSTEM_FOLDERS or "$" in folder else folder,
        "setup": f"cd {shlex.quote(workdir)}" if workdir else 'cd "$IMAGE_WORKDIR"',
    }


def _without_canary(instruction: str) -> str:
    """Strip the leading comments that hold the benchmark's canary string, its marker for data contamination."""
    return re.sub(r"(?i)\A(\s*(<!--|#).*canary.*\n)+", "", instruction).strip()


def _text(path: Path) -> str:
    return read_text(path, MAX_TEXT_BYTES)


def _files_in(folder: Path) -> dict[str, Any]:
    """Read a folder's files, by relative path. Symbolic links are left out: they could point to any local file."""
    listed = (path for path in folder.rglob("*") if not {".git", "__pycache__"} & set(path.relative_to(folder).parts))
    paths = sorted(path for path in listed if path.is_file() and not path.is_symlink() and not folder.is_symlink())
    if sum(path.stat().st_size for path in paths) > MAX_FOLDER_BYTES:
        raise RunError(f"{folder} holds more than {MAX_FOLDER_BYTES >> 20} MiB; put its data into an image")
    return {str(path.relative_to(folder)): _as_file(path) for path in paths}


def _as_file(path: Path) -> str | dict[str, Any]:
    """A file's content: as text, or in base64 if the file is binary or executable."""
    # Reading a script as text normalises Windows line endings, which a shell cannot run.
    content = _text(path).encode() if path.suffix == ".sh" else path.read_bytes()
    executable = bool(path.stat().st_mode & 0o100)
    if not executable:
        text = content.decode(errors="ignore")
        if text.encode() == content:
            return text
    return {"base64": base64.b64encode(content).decode(), "executable": executable}
