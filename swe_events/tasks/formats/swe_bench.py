"""Convert SWE-bench instances to tasks. Multilingual, SWE-Gym and SWE-rebench have the same fields."""

import re
import shlex
from pathlib import Path, PurePosixPath
from typing import Any

from swe_events.events.task import Task
from swe_events.tasks.formats.native import make_task
from swe_events.tasks.formats.rows import Row, as_list, from_json_text
from swe_events.tasks.formats.swe_bench_scripts import (
    SWE_GYM,
    evaluation_script,
    files_in,
    official_parser,
    official_recipe,
    pytest_files,
    test_arguments,
)

ACTIVATE = (
    "for conda in /opt/miniconda3 /opt/conda; do "
    '[ -d "$conda/envs/testbed" ] && . "$conda/bin/activate" testbed && break; done'
)
TIMEOUT_S = 1800
# They only fill the log, and `git diff` would put the answer's own text there.
_PRINTS_THE_REPOSITORY = re.compile(r"(?m)^git (status|show|(-c core\.fileMode=false )?diff( \w+)?)$\n?")


def swe_bench_task(row: Row, folder: Path) -> Task:
    """Convert a SWE-bench row to a repository task. A relative `repo` path is resolved against `folder`."""
    row.require("instance_id", "repo", "base_commit", "problem_statement", "test_patch", "fail_to_pass")
    task_id = row.identifier("instance_id")
    repo = row.text("repo").strip()
    sha = row.text("base_commit").strip()
    has_assets = "path" in str(row.take("image_assets") or "")
    source = _source(task_id, repo, sha, row.text("image", "image_name", "docker_image"), folder)
    verifier: dict[str, Any] = {
        "patch": row.text("test_patch"),
        "must_pass": row.texts("fail_to_pass"),
        # Drop entries such as "[ 50%]": a few published test lists include pytest's progress output by mistake.
        "must_not_fail": [test for test in row.texts("pass_to_pass") if not re.fullmatch(r"\[ ?\d*%?\]?", test)],
        "version": str(row.take("version") or ""),
        "fail_only": row.text("eval_type") == "fail_only",
        "in_image": "commit" not in source,
        "timeout_s": TIMEOUT_S,
    }
    settings = from_json_text(row.take("install_config"), "{")
    settings = settings if isinstance(settings, dict) else {}
    is_rebench_v2 = bool(settings and row.has("language") and "commit" not in source)
    if script := row.text("eval_script"):
        # A snapshot is a single new commit of the same files, so `sha` exists only in the image.
        script = _PRINTS_THE_REPOSITORY.sub("", script if verifier["in_image"] else script.replace(sha, "HEAD"))
        verifier |= {"command": script, "log_parser": official_parser(repo)}
    elif commands := row.texts("test_cmd", "test_cmds", "test_command"):
        verifier["command"] = "\n".join(commands)
    elif settings.get("test_cmd"):
        verifier |= _rebench_tests(settings, repo, verifier["patch"], is_rebench_v2)
    elif recipe := official_recipe(repo, verifier["version"]):
        command = evaluation_script(recipe.install, f"{recipe.test} {test_arguments(repo, verifier['patch'])}")
        verifier |= {"command": command, "log_parser": recipe.parser}
    else:
        verifier["command"] = _usual_command(verifier["patch"], verifier["must_pass"] + verifier["must_not_fail"])
    verifier["log_parser"] = row.text("log_parser") or verifier.get("log_parser")
    # Such a script reinstalls the project, or fetches its dependencies, as the official harness lets it.
    verifier["network"] = bool(verifier["log_parser"])
    workdir = f"/{repo.rpartition('/')[2]}" if is_rebench_v2 else "/testbed"
    fields = {
        "id": task_id,
        "prompt": row.statement("problem_statement"),
        "solution": row.text("patch") or None,
        "split": row.take("split"),
        "repository": source | {"workdir": workdir, "verifier": verifier},
    }
    return make_task(row.place, fields | ({"unsupported": "its tests need image_assets"} if has_assets else {}))


def _source(task_id: str, repo: str, sha: str, image: str, folder: Path) -> dict[str, Any]:
    """Where the repository comes from: the published image if `repo` is `owner/name`, or git for a path or a URL."""
    if repo.startswith((".", "/")) or ":" in repo:
        url = repo if ":" in repo else str((folder / repo).resolve())
        return {"commit": {"url": url, "sha": sha.lower()}, "image": image or None}
    owner, separator = ("xingyaoww", "_s_") if repo.lower() in SWE_GYM else ("swebench", "_1776_")
    image = image or f"docker.io/{owner}/sweb.eval.x86_64.{task_id.lower().replace('__', separator)}:latest"
    return {"image": image, "setup": ACTIVATE}


def _rebench_tests(settings: dict[str, Any], repo: str, test_patch: str, is_v2: bool) -> dict[str, Any]:
    """The command and parser in a SWE-rebench row's `install_config`. In its second version, a command is complete."""

    def lines(key: str) -> list[str]:
        given = as_list(settings.get(key) or [])
        return list(map(str, given)) if isinstance(given, list) else []

    test = "\n".join(lines("test_cmd"))
    if is_v2:
        command = evaluation_script("", test)
    else:
        install = "\n".join(lines("eval_commands") + lines("install"))
        command = evaluation_script(install, f"{test} {test_arguments(repo, test_patch)}")
    return {"command": command, "log_parser": settings.get("log_parser")}


def _usual_command(test_patch: str, tests: list[str]) -> str | None:
    """For a project of no published set, the usual command of pytest, Go or Cargo. None if it is none of those."""
    files = pytest_files(tests)
    if files:
        return f"python -m pytest -rA -p no:cacheprovider {shlex.join(files)}"
    packages = sorted({f"./{PurePosixPath(path).parent}" for path in files_in(test_patch, "_test.go")})
    if packages:
        return f"go test -v {shlex.join(packages)}"
    return "cargo test --offline --no-fail-fast" if files_in(test_patch, ".rs") else None
