"""The public surface of whichever `swe_events` is imported. `python -m tests.released.surface` prints it as JSON."""

import importlib
import inspect
import json

import typer.main
from pydantic import BaseModel

from swe_events.cli import build_app
from swe_events.config import Config

PUBLIC_MODULES = ["api", "config", "events", "bus", "store", "streams", "tasks.sandbox"]
NAMED_IN_THE_MANUAL = {
    "tasks.cheating": ["load_rules"],
    "weights.diffing": ["write_delta", "apply_delta"],
    "weights.frames": ["encode_frames", "apply_frames"],
}


def parameters(function):
    """Each as `name`, after `*` if it is keyword-only and before `=` if it may be left out."""
    return [
        "*" * (parameter.kind == parameter.KEYWORD_ONLY) + name + "=" * (parameter.default is not parameter.empty)
        for name, parameter in inspect.signature(function).parameters.items()
    ]


def members(kind):
    """The public attributes that a class gets from our code."""
    found = {}
    for base in reversed(kind.__mro__):
        if base.__module__.startswith("swe_events"):
            names = [*vars(base), *inspect.get_annotations(base)]
            found |= {name: getattr(kind, name, None) for name in names if name[0] != "_" or name == "__init__"}
    return found


def python_names():
    """Each name with its parameters, or with None if it is not a function."""
    modules = {name: importlib.import_module(f"swe_events.{name}").__all__ for name in PUBLIC_MODULES}
    found = {}
    for module, names in (modules | NAMED_IN_THE_MANUAL).items():
        for name in names:
            value = found[f"{module}.{name}"] = getattr(importlib.import_module(f"swe_events.{module}"), name)
            if inspect.isclass(value):
                found |= {f"{module}.{name}.{member}": inner for member, inner in members(value).items()}
    return {
        name: parameters(value) if inspect.isroutine(value) and callable(value) else None
        for name, value in found.items()
    }


def commands(command, words):
    """Each command, each of its flags, and each of its arguments by position."""
    yield words
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    yield from (f"{words} <{position}>" for position in range(len(arguments)))
    for parameter in command.params:
        yield from (f"{words} {flag}" for flag in [*parameter.opts, *parameter.secondary_opts] if flag[0] == "-")
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{words} {name}")


def config_keys(section, prefix=""):
    for key, value in section:
        yield from config_keys(value, f"{prefix}{key}.") if isinstance(value, BaseModel) else [prefix + key]


def surface():
    return {
        "python": python_names(),
        "commands": sorted(commands(typer.main.get_command(build_app()), "swe-events")),
        "config_keys": sorted(config_keys(Config())),
    }


if __name__ == "__main__":
    print(json.dumps(surface(), indent=1))
