"""The `swebench` package's parsers and grading, imported without the rest of its harness.

The harness's `__init__` imports Docker's, Modal's and Hugging Face's clients, which take seconds and 150 MB.
"""

import importlib
import importlib.util
import sys
from functools import cache
from types import ModuleType

START = ">>>>> Start Test Output"
END = ">>>>> End Test Output"
EXIT_CODE = ">>>>> Test Exit Code"
"""The markers that an evaluation script prints around its tests."""


@cache
def harness(name: str) -> ModuleType:
    """A module of `swebench.harness`, such as `grading`."""
    if "swebench.harness" not in sys.modules:
        spec = importlib.util.find_spec("swebench.harness")
        assert spec
        sys.modules.setdefault(spec.name, importlib.util.module_from_spec(spec))
    return importlib.import_module(f"swebench.harness.{name}")


def parser_names() -> list[str]:
    return list(harness("log_parsers").PARSER_REGISTRY)
