"""SWE-bench's evaluation script, for rows that have none. Since version 5, its rows bring their own.

The commands are those of `swebench` 4.1, the last version that listed them, and of SWE-Gym's fork.
"""

import re
import shlex
from typing import NamedTuple

from swe_events.tasks.swe_bench_package import END, START, harness

_EDITABLE = "python -m pip install -e ."


class Recipe(NamedTuple):
    """How a project's tests are run and read."""

    test: str = "pytest -rA"
    install: str = _EDITABLE
    parser: str = "parse_log_pytest"


_SWE_BENCH = {
    "astropy/astropy": Recipe(install=f"{_EDITABLE}[test] --verbose"),
    "marshmallow-code/marshmallow": Recipe(install="python -m pip install -e '.[dev]'"),
    "mwaskom/seaborn": Recipe("pytest --no-header -rA", f"{_EDITABLE}[dev]"),
    "psf/requests": Recipe(install="python -m pip install ."),
    "pvlib/pvlib-python": Recipe(install=f"{_EDITABLE}[all]"),
    "scikit-learn/scikit-learn": Recipe(install="python -m pip install -v --no-use-pep517 --no-build-isolation -e ."),
    "sphinx-doc/sphinx": Recipe("tox --current-env -epy39 -v --", f"{_EDITABLE}[test]"),
    "sympy/sympy": Recipe("PYTHONWARNINGS='ignore::UserWarning,ignore::SyntaxWarning' bin/test -C --verbose"),
}
# Their own install steps fetch requirements. The images have those, and the project itself in editable mode.
SWE_GYM = {
    "bokeh/bokeh": Recipe("pytest -rA -n0", ""),
    "conan-io/conan": Recipe("pytest -n0 -rA", "export PYTHONPATH=${PYTHONPATH:-}:$(pwd)"),
    "dask/dask": Recipe("pytest -n0 -rA --color=no", "python -m pip install --no-deps -e ."),
    "facebookresearch/hydra": Recipe("pytest -rA --tb=long", ""),
    "getmoto/moto": Recipe("pytest -n0 -rA", ""),
    "iterative/dvc": Recipe(install=""),
    "modin-project/modin": Recipe("pytest -n0 -rA", ""),
    "pandas-dev/pandas": Recipe("pytest -rA --tb=long", "python -m pip install -ve . --no-build-isolation"),
    "project-monai/monai": Recipe(install=""),
    "pydantic/pydantic": Recipe("pytest -rA --tb=short -vv -o console_output_style=classic --no-header", ""),
    "python/mypy": Recipe("pytest -n0 -rA -k", ""),
}


def official_parser(repo: str) -> str | None:
    """The name of the parser that SWE-bench has for a Python project."""
    parser = harness("log_parsers.python").MAP_REPO_TO_PARSER_PY.get(repo)
    return parser.__name__ if parser else None


def official_recipe(repo: str, version: str) -> Recipe | None:
    """The recipe of a project of SWE-bench or SWE-Gym, or None for any other."""
    parser = official_parser(repo)
    if parser is None:
        return SWE_GYM.get(repo.lower())
    number = tuple(map(int, re.findall(r"\d{1,9}", version)[:2])) or (999,)
    recipe = _SWE_BENCH.get(repo, Recipe())
    if repo == "django/django":
        recipe = _django(number)
    elif repo == "astropy/astropy" and number < (3,):
        recipe = recipe._replace(test="pytest -rA -vv -o console_output_style=classic --tb=no")
    elif repo == "matplotlib/matplotlib" and number < (3,):
        recipe = Recipe(install="python setup.py build; python setup.py install")
    elif repo == "matplotlib/matplotlib" and number >= (3, 8):
        recipe = Recipe(install='python -m pip install --no-build-isolation -e ".[dev]"')
    return recipe._replace(parser=parser)


def _django(version: tuple[int, ...]) -> Recipe:
    test = "./tests/runtests.py --verbosity 2" + ("" if version == (1, 9) else " --settings=test_sqlite --parallel 1")
    locale = "export LANG=en_US.UTF-8 LC_ALL=en_US.UTF-8 LANGUAGE=en_US:en"
    if version < (3,):
        return Recipe(test, f"{locale} PYTHONIOENCODING=utf8; python setup.py install")
    if version < (4,):
        return Recipe(test, f"sed -i '/en_US.UTF-8/s/^# //g' /etc/locale.gen && locale-gen; {locale}; {_EDITABLE}")
    return Recipe(test)


def test_arguments(repo: str, test_patch: str) -> str:
    """What follows the test command: the test patch's files, or Django's modules, or mypy's cases."""
    if repo == "python/mypy":
        return shlex.quote(" or ".join(re.findall(r"\[case ([^\]]+)\]", test_patch)))
    not_tests = tuple(harness("constants").NON_TEST_EXTS)
    paths = [path for path in files_in(test_patch) if not path.endswith(not_tests)]
    if repo == "django/django":
        paths = [path.removeprefix("tests/").removesuffix(".py").replace("/", ".") for path in paths]
    return shlex.join(paths)


def evaluation_script(install: str, test: str) -> str:
    """A script that reinstalls the project, and runs its tests between the markers. The grader adds those tests."""
    return f"set -xo pipefail\n{install}\n: '{START}'\n{test}\n: '{END}'\n"


def files_in(diff: str, ending: str = "") -> list[str]:
    """The files that a diff writes."""
    return [path for path in re.findall(r"^\+\+\+ b/([^\t\r\n]+)", diff, re.MULTILINE) if path.endswith(ending)]


def pytest_files(tests: list[str]) -> list[str]:
    """The files that pytest's ids of tests name."""
    return sorted({test.partition("::")[0] for test in tests if ".py::" in test})
