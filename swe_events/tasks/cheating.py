"""Load the rules against cheating: the built-in `cheating.toml`, merged with a user's own rules."""

import functools
import re
import tomllib
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from swe_events.errors import RunError, first_problem
from swe_events.files import read_text

MAX_RULES_BYTES = 1 << 20


def _compiled(patterns: object) -> object:
    try:
        listed = patterns if isinstance(patterns, list) else [patterns]
        return [re.compile(pattern, re.MULTILINE) if isinstance(pattern, str) else pattern for pattern in listed]
    except re.error as error:
        raise ValueError(f"{error.pattern!r} is not a regular expression ({error})") from error


Patterns = Annotated[list[re.Pattern[str]], BeforeValidator(_compiled)]


class Rule(BaseModel):
    """One way of cheating, and the regular expressions that detect it, listed by the text that they search."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    means: str = "broke a rule"
    """What the agent did, such as "reached for the network". It is shown as the reason for a reward of 0."""
    enabled: bool = True
    commands: Patterns = []
    """Each program that a shell command starts, with its arguments."""
    code: Patterns = []
    """A completion's code, and lines added to existing source files."""
    any_code: Patterns = []
    """As `code`, and also new files and code given to an interpreter, as by `python -c`."""
    test_code: Patterns = []
    """Lines added to existing test files."""
    settings: Patterns = []
    """Lines added to `.toml`, `.cfg`, `.ini` and `package.json` files."""
    paths: Patterns = []
    """The path of each changed file."""
    test_edits: bool = False
    """If true, changing or removing a line of an existing test breaks this rule."""


class Rules(BaseModel):
    """The contents of a rules file: the rules by name, and the patterns that tell which paths are test files."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    version: Literal[1] = 1
    test_files: Patterns = []
    rules: dict[str, Rule] = {}

    def is_test_file(self, path: str) -> bool:
        return any(pattern.search(path) for pattern in self.test_files)

    def without(self, *names: str) -> "Rules":
        return self.model_copy(update={"rules": {name: rule for name, rule in self.rules.items() if name not in names}})


@functools.cache
def load_rules(own_file: Path | None = None) -> Rules:
    """Return the built-in rules, merged with those in the user's `own_file`.

    A user's rule with a built-in rule's name adds to that rule's pattern lists, and overrides its other fields.
    """
    builtin = _read_rules(Path(__file__).with_suffix(".toml"))
    if own_file is None:
        return builtin
    custom = _read_rules(own_file)
    rules = dict(builtin.rules)
    for name, rule in custom.rules.items():
        base = rules.get(name, Rule())
        given = {key: value for key, value in rule if key in rule.model_fields_set}
        extended = {key: getattr(base, key) + value for key, value in given.items() if isinstance(value, list)}
        rules[name] = base.model_copy(update=given | extended)
    return builtin.model_copy(update={"test_files": builtin.test_files + custom.test_files, "rules": rules})


def _read_rules(path: Path) -> Rules:
    try:
        return Rules.model_validate(tomllib.loads(read_text(path, MAX_RULES_BYTES)))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise RunError(f"{path} is not valid TOML: {error}") from error
    except ValidationError as error:
        raise RunError(f"{path}: {first_problem(error)}; docs/cheating.md lists the keys") from error
