"""Read each test's status from a JUnit report or a log, for tasks that name none of SWE-bench's parsers."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal
from xml.etree import ElementTree

from swe_events.tasks.swe_bench_package import harness

Status = Literal["passed", "xfailed", "skipped", "failed"]
Statuses = dict[str, Status]

_BEST_TO_WORST: list[Status] = ["passed", "xfailed", "skipped", "failed"]
_WORDS: dict[str, Status] = {
    **dict.fromkeys(["ok", "pass", "passed", "✓", "✔", "[ok]", "[x]"], "passed"),
    **dict.fromkeys(["xfail", "expected failure"], "xfailed"),
    **dict.fromkeys(["skip", "skipped", "ignored", "pending", "○", "s"], "skipped"),
    ".": "passed",
}
_LOG_LINES = [
    re.compile(pattern)
    for pattern in (
        r"--- (?P<word>PASS|FAIL|SKIP): (?P<name>\S+) \(.*\)",  # go test -v
        r"test (?P<name>[^(].*?) \.\.\. (?P<word>ok|FAILED|ignored).*",  # cargo test
        r"(?P<name>.+?) \.\.\. +(?P<word>ok|OK|FAIL|ERROR|skipped|expected failure)(?: .*)?",  # unittest, Django
        r"(?P<word>FAIL|ERROR): (?P<name>\w+ \([\w.]+\)).*",
        r"(?P<name>test_\w+) (?P<word>ok|F|E)(?: +\[\w+\])?",  # SymPy
        r"(?P<word>PASSED|FAILED|ERROR|XFAIL) (?P<name>\S+::\S+).*",  # pytest -rA, if tox drops --junitxml
        r"(?:ok) \d+ (?:- )?(?P<name>.+?) # (?P<word>SKIP).*",  # TAP
        r"(?P<word>ok|not ok) \d+ (?:- )?(?P<name>.+?)(?: # .*)?",
        r"(?P<word>[✓✔✕✗×○]) (?P<name>.+?)(?: \(?\d+ ?m?s\)?)?",  # noqa: RUF001  Jest, Vitest, Mocha
        r"\[ +(?P<word>OK|FAILED) +\] (?P<name>\S+\.\S+?)(?:,? .*)?",  # GoogleTest
        r"(?P<word>\[(?:ok|err)\]): (?P<name>.+?)(?: \(\d+ m?s\))?",  # Redis
        r"(?P<name>\S.*#.+?) = [\d.]+ s = (?P<word>[.FES])",  # Minitest
    )
]
_MAX_LINE = 2000


def from_junit(report: bytes, *, short_names: bool = True) -> Statuses:
    """Parse a JUnit XML report. Each test is listed as `class.name` and, with `short_names`, as `name` too."""
    statuses: Statuses = {}
    try:  # A DOCTYPE could define entities that expand without limit.
        cases = [] if b"<!DOCTYPE" in report else list(ElementTree.fromstring(report).iter("testcase"))
    except (ElementTree.ParseError, ValueError, LookupError):
        return statuses
    for case in cases:
        skip = case.find("skipped")
        status: Status = "passed"
        if case.find("failure") is not None or case.find("error") is not None:
            status = "failed"
        elif skip is not None:
            # pytest reports an expected failure as a skip: by its type, or in older versions by its message.
            is_expected = skip.get("type") == "pytest.xfail" or "expected test" in skip.get("message", "")
            status = "xfailed" if is_expected else "skipped"
        name = case.get("name", "")
        class_name = case.get("classname", "")
        _record(statuses, f"{class_name}.{name}", status)
        if short_names:
            _record(statuses, name, status)
    return statuses


def from_log(log: str) -> Statuses:
    """Parse a test runner's log. A name keeps its worst status, so printing extra passes cannot hide a failure."""
    statuses: Statuses = {}
    for name, word in _outcomes(log):
        _record(statuses, name, _WORDS.get(word.lower(), "failed"))
    for name in _passed_after_printing(log):
        statuses.setdefault(name, "passed")
    for name in list(statuses):
        # Python 3.11 prints "test_a (module.Class.test_a)". Also record the older form, "test_a (module.Class)".
        if found := re.fullmatch(r"(\w+) \(([\w.]+)\.\1\)", name):
            _record(statuses, f"{found[1]} ({found[2]})", statuses[name])
    return statuses


def from_r2e_log(log: str) -> dict[str, str]:
    """Parse pytest's closing summary as R2E-Gym does, which names a test `Class.test`, without its file."""
    statuses = {}
    summary = [*log.replace("\r", "").split("short test summary info"), ""][1]
    for line in summary.split("\n"):
        status = next((word for word in ("PASSED", "FAILED", "ERROR") if word in line), None)
        if status:
            statuses[".".join(line.split("::")[1:]).split(" - ")[0]] = status
    return statuses


def status_of(test: str, statuses: Statuses) -> Status | None:
    """A test's status, looked up by its own id and then by its JUnit name. None if it was not reported.

    If the id stands for several cases of a parametrised test, the worst of their statuses counts.
    """
    names = dict.fromkeys([test, _as_junit(test)])
    for name in names:
        if name in statuses:
            return statuses[name]
    for name in names:
        function = name.partition("[")[0]
        cases = (key for key in statuses if key.startswith(f"{function}["))
        found = [statuses[key] for key in cases if name == function or name in _as_published(key)]
        if found:
            return max(found, key=_BEST_TO_WORST.index)
    return None


def _as_published(case: str) -> set[str]:
    """The ids that SWE-bench's parsers make of a parametrised case. They cut at a space, shorten paths, and so on."""
    parsers = harness("log_parsers.python")
    rewriting = (parsers.parse_log_pytest_options, parsers.parse_log_pytest_v2, parsers.parse_log_matplotlib)
    return {name for parse in rewriting for name in parse(f"PASSED {case}", None)}


def _passed_after_printing(log: str) -> Iterator[str]:
    """The unittest tests whose `ok` comes on a later line than their name."""
    latest = None
    for line in log.split("\n"):
        if " ... " in line:
            latest = line.partition(" ... ")[0].strip()
        elif latest and line.strip() == "ok":
            yield latest
            latest = None


def _as_junit(test: str) -> str:
    """Convert a test id such as `tests/a.py::Class::test[1]` to its JUnit name, `tests.a.Class.test[1]`."""
    address, bracket, parameters = test.partition("[")
    file, *names = address.replace("#", "::").split("::")
    return ".".join([file.removesuffix(".py").replace("/", "."), *names]) + bracket + parameters


def _outcomes(log: str) -> Iterator[tuple[str, str]]:
    """The test's name and the status word of each log line that reports a result."""
    for line in (line.strip() for line in log.split("\n") if len(line) <= _MAX_LINE):
        if line.startswith('{"Time"'):  # go test -json
            with suppress(ValueError, KeyError):
                line = str(json.loads(line)["Output"]).strip()
        for pattern in _LOG_LINES:
            if found := pattern.fullmatch(line):
                yield found["name"], found["word"]
                break


def _record(statuses: Statuses, name: str, status: Status) -> None:
    """Set a test's status, unless it already has a worse one."""
    statuses[name] = max(status, statuses.get(name, status), key=_BEST_TO_WORST.index)
