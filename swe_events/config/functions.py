"""Importing a user's function that the config names as `module:function`."""

import importlib
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from swe_events.errors import RunError, one_line


def import_function(
    key: str, name: str, import_path: Path | None, *parameters: str, optional: str = ""
) -> Callable[..., Any]:
    """Import `name`, the value of config key `key`, and check that it takes these positional parameters.

    It may also have a parameter called `optional`.

    `import_path` and the working directory are added to `sys.path`. Any failure raises `RunError`.
    """
    module, _, attribute = name.partition(":")
    sys.path += [str(folder) for folder in (import_path, Path.cwd()) if folder and str(folder) not in sys.path]
    try:
        function: Callable[..., Any] = getattr(importlib.import_module(module), attribute)
        signature = inspect.signature(function)
        signature.bind(*parameters, **dict.fromkeys(signature.parameters.keys() & {optional}))
    except Exception as error:
        raise RunError(
            f"cannot use {key} {name} ({one_line(error)}); "
            f"define {attribute}({', '.join(parameters)}) in {module}.py, beside the config"
        ) from error
    return function
