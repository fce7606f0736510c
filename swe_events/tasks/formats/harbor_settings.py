"""A Harbor task's `task.toml`. Each setting is honoured, or has no bearing on a reward, or is refused by name."""

import re
from collections.abc import Iterator
from typing import Any

_NETWORK = {"network_mode"}
_KNOWN = {
    "": {"version", "schema_version", "task", "metadata", "source", "artifacts"}
    | {"agent", "environment", "solution", "verifier"},
    "agent": {"timeout_sec", "user"} | _NETWORK,
    "environment": {"docker_image", "workdir", "env", "healthcheck", "allow_internet", "build_timeout_sec"}
    | {"cpus", "memory_mb", "storage_mb", "memory", "storage"}
    | _NETWORK,
    "solution": {"env"},
    "verifier": {"timeout_sec", "env", "user"} | _NETWORK,
}
_HARMLESS = {"environment.os": "linux", "verifier.environment_mode": "shared"}
"""Settings that are refused, unless they have this value."""


def refused_settings(settings: dict[str, Any]) -> Iterator[str]:
    """The full name of each setting that asks for something that we cannot give."""
    for table, known in _KNOWN.items():
        for key, value in (settings.get(table, {}) if table else settings).items():
            name = f"{table}.{key}".lstrip(".")
            is_unknown = key not in known and value and value != _HARMLESS.get(name)
            if is_unknown or (key == "network_mode" and value == "allowlist"):
                yield name


def repository_fields(settings: dict[str, Any]) -> dict[str, Any]:
    """The fields of `Repository`, and of its `verifier`, that the settings give."""
    agent, environment, solution, verifier = (
        settings.get(table, {}) for table in ("agent", "environment", "solution", "verifier")
    )
    baseline = environment.get("network_mode") or ("public" if environment.get("allow_internet", True) else "none")
    health_check = {re.sub("_sec$", "_s", key): value for key, value in environment.get("healthcheck", {}).items()}
    return {
        "env": _variables(environment),
        "user": _user(agent),
        "health_check": health_check or None,
        "network": agent.get("network_mode", baseline) == "public",
        "memory_mb": environment.get("memory_mb") or _megabytes(environment.get("memory")),
        "disk_mb": environment.get("storage_mb") or _megabytes(environment.get("storage")),
        "cpus": environment.get("cpus"),
        "timeout_s": agent.get("timeout_sec"),
        "solution_env": {"DEBIAN_FRONTEND": "noninteractive"} | _variables(solution),
        "verifier": {
            "env": _variables(verifier),
            "user": _user(verifier),
            "network": verifier.get("network_mode", baseline) == "public",
            "timeout_s": verifier.get("timeout_sec", 600),
        },
    }


def _variables(table: dict[str, Any]) -> dict[str, str]:
    return {key: str(value) for key, value in table.get("env", {}).items()}


def _user(table: dict[str, Any]) -> str | None:
    return str(table["user"]) if "user" in table else None


def _megabytes(size: str | None) -> int | None:
    """An older task's size, such as `2G`."""
    if not size:
        return None
    found = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([KMG])I?B?", size.strip().upper())
    if not found:
        raise ValueError(f"{size!r} is no size such as 2G")
    return int(float(found[1]) * 1024.0 ** ("KMG".index(found[2]) - 1))
