"""The source of a model's chat templates, in a form that transformers can render."""

import json
import re
from pathlib import Path

from swe_events.errors import RunError, one_line

_SET = r"(?P<open>\{%-?) *set "
_CLOSE = r" *(?P<close>-?%\})"
_APPEND = re.compile(rf"{_SET}_ = (?P<list>\w+\.\w+)\.append\((?P<item>[^%]*)\){_CLOSE}")
_POP = re.compile(rf"{_SET}(?P<name>\w+) = (?P<list>\w+\.\w+)\.pop\(0\){_CLOSE}")


def chat_templates(loaded: str | dict[str, str] | None, folder: Path) -> dict[str, str]:
    """The model's chat templates, by name: those that its tokenizer `loaded`, or else its processor's."""
    path = folder / "chat_template.json"
    if not loaded and path.exists():
        try:
            loaded = json.loads(path.read_bytes())["chat_template"]
        except (ValueError, TypeError, LookupError) as error:
            raise RunError(f"{path} holds no chat_template ({one_line(error)}); download it again") from error
    named = {"default": loaded} if isinstance(loaded, str) else loaded or {}
    return {name: _without_mutation(source) for name, source in named.items() if source}


def _without_mutation(source: str) -> str:
    """Rewrite `append` and `pop(0)` on a namespace's list as assignments.

    Templates that were edited for llama.cpp, such as Kimi K2's, use them, and transformers' sandbox forbids both.
    """
    source = _APPEND.sub(r"\g<open> set \g<list> = \g<list> + [\g<item>] \g<close>", source)
    return _POP.sub(r"\g<open> set \g<name> = \g<list>[0] %}{% set \g<list> = \g<list>[1:] \g<close>", source)
