"""From a TOML file and `--set` overrides to a `Config`, and back.

Between the file and the `Config`, settings are a flat dict of dotted keys, which is easy to merge and compare.
"""

import difflib
import json
import os
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import orjson
import tomli_w
from pydantic import ValidationError

from swe_events.config.settings import Config
from swe_events.errors import RunError, first_problem
from swe_events.files import read_text

MAX_CONFIG_BYTES = 1 << 20
CONFIG_FILE = "config.toml"
CODE_KEYS = ("trainer.advantage", "trainer.loss", "tasks.reward", "tasks.sets", "agent.command", "agent.harnesses")
"""The keys that may name the user's own code."""
REWARD_WEIGHT = "tasks.reward_weights."
"""A part's name follows this, so any key that starts with it is valid."""
_PATH_KEYS = (
    *("store.url", "tasks.file", "tasks.import_path", "tasks.rules", "node.staging_dir", "trainer.local_dir"),
    *("sft.file", "sft.dir", "monitor.index_dir"),
    *("kafka.ca_file", "kafka.cert_file", "kafka.key_file", "kafka.sasl_password_file", "monitor.tensorboard_dir"),
)

Settings = dict[str, Any]


def load_config(path: str | Path | None = None, overrides: Iterable[str] = ()) -> Config:
    """Read a config file, or the one in a run's folder, and apply `key=value` overrides."""
    file = None if path is None else config_file(Path(path))
    return to_config(read_settings(file, overrides), file.parent if file else Path.cwd())


def config_file(path: Path) -> Path:
    """Return `path` itself, or the config file inside it if it is a run's folder."""
    if not path.is_dir():
        return path
    if not (path / CONFIG_FILE).exists():
        raise RunError(f"{path} holds no run (no {CONFIG_FILE}); start one with: swe-events run --dir {path}")
    return path / CONFIG_FILE


def read_settings(file: Path | None, overrides: Iterable[str] = ()) -> Settings:
    """Read only the keys that the user gave, in the file and the overrides.

    A relative path is resolved against the folder of the file that names it, or for an override the working directory.
    """
    settings = _read_file(file, []) if file else {}
    settings |= _resolve_paths(dict(_flatten(dict(map(_parse_override, overrides)))), Path.cwd())
    return _with_import_path(file.parent if file else Path.cwd(), settings)


def to_config(settings: Settings, folder: Path) -> Config:
    """Validate the settings. By default the store, generated tasks and the warm-started model go in `folder`."""
    known = to_settings(Config())
    for key in sorted(settings.keys() - known.keys()):
        if not key.startswith(REWARD_WEIGHT):
            raise RunError(f'unknown config key "{key}"; {_suggestion(key, list(known))}')
    defaults = {"store.url": str(folder.resolve() / "store")}
    if settings.get("make.projects"):
        defaults["tasks.file"] = str(folder.resolve() / "tasks" / "tasks.jsonl")
    if settings.get("sft.steps"):
        defaults["sft.dir"] = str(folder.resolve() / "warm-start")
    try:
        return Config.model_validate(nest(defaults | settings))
    except ValidationError as error:
        raise RunError(f"bad config: {first_problem(error)}") from error


def to_settings(config: Config) -> Settings:
    """Flatten a config to dotted keys and JSON values."""
    return dict(_flatten(config.model_dump(mode="json")))


def with_settings(config: Config, changes: Settings) -> Config:
    """A validated copy of the config with these keys changed."""
    return Config.model_validate(nest(to_settings(config) | changes))


def to_toml(config: Config, folder: Path) -> str:
    """Write every key that has a value as TOML. Paths inside `folder` are made relative, so the folder can move."""
    settings = {key: value for key, value in to_settings(config).items() if value is not None}
    for key in settings.keys() & _PATH_KEYS:
        settings[key] = _within(folder, settings[key])
    settings["tasks.sets"] = [task_set.model_dump(mode="json", exclude_none=True) for task_set in config.tasks.sets]
    for task_set in settings["tasks.sets"]:
        if "file" in task_set:
            task_set["file"] = _within(folder, task_set["file"])
    settings["make.projects"] = [project.model_dump(mode="json", exclude_none=True) for project in config.make.projects]
    return tomli_w.dumps(nest(settings))


def _within(folder: Path, path: str) -> str:
    """The path relative to the folder, if it lies inside it."""
    return str(Path(path).relative_to(folder.resolve())) if Path(path).is_relative_to(folder.resolve()) else path


def _read_file(file: Path, extended_by: list[Path]) -> Settings:
    """Read a file's keys, merged over those of the file that it `extends`. `extended_by` is for detecting a cycle."""
    try:
        own = dict(_flatten(tomllib.loads(read_text(file, MAX_CONFIG_BYTES))))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise RunError(f"{file} is not valid TOML: {error}") from error
    if {"config_version", "agent.system_prompt"} <= own.keys() and "extends" not in own:
        # A run's saved config lists every key. If it lacks `agent.tools`, it is from a release that had only `bash`.
        own.setdefault("agent.tools", ["bash"])
    inherited: Settings = {}
    base = own.pop("extends", None)
    if base is not None:
        if not isinstance(base, str) or not base or "\0" in base:
            raise RunError(f'{file} has extends = {base!r}; write it as extends = "other.toml"')
        if file.resolve() in extended_by:
            raise RunError(f"{file} extends itself, directly or through others; remove one `extends`")
        inherited = _read_file(file.parent / _expand_home(base), [*extended_by, file.resolve()])
    return _with_import_path(file.parent, inherited | _resolve_paths(own, file.parent))


def _with_import_path(folder: Path, settings: Settings) -> Settings:
    """If the settings name user code, default `tasks.import_path` to `folder`."""
    if any(settings.get(key) for key in CODE_KEYS):
        return {"tasks.import_path": str(folder.resolve())} | settings
    return settings


def as_overrides(settings: Mapping[str, Any]) -> list[str]:
    """The settings as `key=value` overrides. A value may hold paths."""
    try:
        return [f"{key}={json.dumps(value, ensure_ascii=False, default=os.fspath)}" for key, value in settings.items()]
    except TypeError as error:
        raise RunError(f"a setting is no plain value ({error}); give a function as module:function") from error


def _parse_override(override: str) -> tuple[str, Any]:
    """Split `key=value`. The value is read as TOML or JSON, or else taken as a plain string."""
    key, equals, text = override.partition("=")
    if not equals:
        raise RunError(f'--set "{override}" has no value; write it as key=value')
    key = _normalised_key(key.strip())
    try:
        return key, tomllib.loads(f"value = {text}")["value"]
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        text = text.strip()
        if text.startswith(("[", "{", '"')) or text == "null":
            with suppress(orjson.JSONDecodeError):  # JSON escapes an emoji in a way that TOML forbids.
                return key, orjson.loads(text)
        if text.startswith("[") and isinstance(to_settings(Config()).get(key), list):
            raise RunError(f"--set {key} is no valid list ({error}); quote each item, as in ['a', 'b']") from error
    return key, text


def _normalised_key(key: str) -> str:
    """The key in lower case, except for the name of a reward's part."""
    return REWARD_WEIGHT + key[len(REWARD_WEIGHT) :] if key.lower().startswith(REWARD_WEIGHT) else key.lower()


def _resolve_paths(settings: Settings, folder: Path) -> Settings:
    """Make the settings' relative paths absolute, starting from `folder`. URLs and names on the hub are unchanged."""
    resolved = _with_one_task_source(settings)
    for key in resolved.keys() & _PATH_KEYS:
        if resolved[key] is not None:
            resolve = _resolve_task_file if key == "tasks.file" else _resolve_path
            resolved[key] = resolve(resolved[key], folder)
    if isinstance(resolved.get("tasks.sets"), list):
        resolved["tasks.sets"] = [_resolve_task_set(task_set, folder) for task_set in resolved["tasks.sets"]]
    name = str(settings.get("model.name", ""))
    if name:
        model = folder / _expand_home(name)
        resolved["model.name"] = str(model.resolve()) if model.is_dir() else name
    projects = settings.get("make.projects")
    if isinstance(projects, list):
        resolved["make.projects"] = [_resolve_project_source(project, folder) for project in projects]
    python = str(settings.get("sglang.python", ""))
    if "/" in python:
        # Use `absolute`: `resolve` would follow the interpreter's symlink out of its virtual environment.
        resolved["sglang.python"] = str((folder / _expand_home(python)).absolute())
    return resolved


def _with_one_task_source(settings: Settings) -> Settings:
    """Turn a list in `tasks.file` into `tasks.sets`, and have either key replace the other's inherited value."""
    files = settings.get("tasks.file")
    if isinstance(files, list):
        sets = [{"name": re.sub(r"[^A-Za-z0-9_-]+", "-", Path(str(file)).stem), "file": file} for file in files]
        return settings | {"tasks.file": None, "tasks.sets": sets}
    if files:
        return {"tasks.sets": []} | settings
    return {"tasks.file": None} | settings if settings.get("tasks.sets") else dict(settings)


def _resolve_path(given: Any, folder: Path) -> Any:
    location = str(given).removeprefix("file://")
    return str((folder / _expand_home(location)).resolve()) if location and "://" not in location else given


def _resolve_task_file(given: Any, folder: Path) -> Any:
    return given if is_hub_name(str(given), folder) else _resolve_path(given, folder)


def _resolve_task_set(task_set: Any, folder: Path) -> Any:
    has_file = isinstance(task_set, dict) and "file" in task_set
    return task_set | {"file": _resolve_task_file(task_set["file"], folder)} if has_file else task_set


def is_hub_name(name: str, folder: Path) -> bool:
    """Whether this is like a Hugging Face name, `owner/name` or `owner/name:subset`, and no path in `folder`."""
    is_like_a_file = re.search(r"\.(jsonl?|[ct]sv|parquet|gz|txt|toml|yaml)$", name, re.IGNORECASE)
    found = re.fullmatch(r"(\w[\w.-]*)/[\w.-]+(:[\w.-]+)?", name)
    return bool(found and not is_like_a_file and not os.path.lexists(folder / found[1]))


def _resolve_project_source(project: Any, folder: Path) -> Any:
    """Make the `source` of an entry in `make.projects` absolute, if it names a local folder."""
    source = project.get("source") if isinstance(project, dict) else None
    if source and isinstance(source, str):
        path = folder / _expand_home(source)
        if os.path.isdir(path):  # noqa: PTH112
            return project | {"source": str(path.resolve())}
    return project


def _expand_home(location: str) -> Path:
    return Path(location).expanduser() if location.partition("/")[0] == "~" else Path(location)


def _suggestion(key: str, known: list[str]) -> str:
    """A hint for an unknown key: the closest known key, if there is one."""
    same_leaf = [other for other in known if other.split(".")[-1] == key.split(".")[-1]]
    inside = [other for other in known if other.startswith(f"{key}.")]
    close = same_leaf or inside or difflib.get_close_matches(key, known, n=1)
    return f'did you mean "{close[0]}"?' if close else "docs/configuration.md lists the keys"


def _flatten(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield _normalised_key(prefix + key), value


def nest(settings: Settings) -> dict[str, Any]:
    """Turn dotted keys into nested tables."""
    table: dict[str, Any] = {}
    for key, value in settings.items():
        *sections, leaf = key.split(".", 2)
        inner = table
        for section in sections:
            inner = inner.setdefault(section, {})
        inner[leaf] = value
    return table
