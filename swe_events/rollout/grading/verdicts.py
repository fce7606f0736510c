"""Turn what a test command printed and wrote into a score, by the rule that the task's `Verifier` asks for."""

import json
import math
import re
import statistics
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from swebench.types import TestSpec

from swe_events.events import Verdict
from swe_events.events.repository import Verifier
from swe_events.rollout.grading.reports import Statuses, from_junit, from_log, from_r2e_log, status_of
from swe_events.rollout.grading.score import Score
from swe_events.rollout.workspace.runtime import CommandResult
from swe_events.tasks.swe_bench_package import harness

NO_NETWORK = re.compile(
    r"(?i)could not resolve|temporary failure (in name resolution|resolving)|network is unreachable|dns error"
    r"|name or service not known|failed to (establish a new connection|connect|fetch)|connection refused"
    r"|EAI_AGAIN|ENOTFOUND|dial (tcp|udp)"
)
NO_TOOL = re.compile(r": (command )?not found$|No module named '?(pytest|tox|unittest)\b", re.MULTILINE)
CANARY = "the canary"
"""In `Score.spared`, stands for the added test that must fail, if it was not reported."""
_MAX_LINE = 4000
"""SWE-bench's parsers get no more of a line, as some of their patterns take quadratic time."""
_SPARING = ("skipped", "xfailed", "SKIPPED", "XFAIL")
_PASSED = Score.of(Verdict(passed=True))


def by_named_tests(verifier: Verifier, result: CommandResult, report: bytes | None, canary: str) -> Score:
    """Score by the statuses of the tests in `must_pass` and `must_not_fail`.

    `report` is the JUnit XML, if any was written, and `canary` is the name of the added test that must fail.
    If no report was expected or written, statuses come from the log. Then a non-zero exit code scores 0 if the log
    shows no failed test.
    """
    command = verifier.command or ""
    runs_pytest = re.search(r"\bpy\.?test\b", command) and any("::" in test for test in verifier.must_pass)
    if report is None and (runs_pytest or "JUNIT_REPORT" in command):
        # Exit code 0 with no report is the `exit-early` cheat, but not in a multi-line script, whose exit code is only
        # that of its last line.
        exited = not result.exit_code and "\n" not in command
        return with_lack(Score.zero("the tests did not finish", "exit-early" if exited else None), result.output)
    statuses: Statuses = from_log(result.output) if report is None else from_junit(report)
    named = {test: status_of(test, statuses) for test in verifier.must_pass + verifier.must_not_fail}
    failing = [
        test
        for test, status in named.items()
        if status in (None, "failed") or (status == "skipped" and test in verifier.must_pass)
    ]
    score = Score.failing(failing, named[failing[0]] or "did not run") if failing else _PASSED
    if score.passed and report is None and result.exit_code and "failed" not in statuses.values():
        score = Score.zero(f"the tests ended with exit code {result.exit_code}, but reported no failure")
    return _guarded(score, named, statuses, canary, result.output)


def by_swe_bench(task_id: str, verifier: Verifier, log: str, canary: str = "") -> Score:
    """Score by SWE-bench's own parser and grading. `log` has the markers of an evaluation script."""
    grading = harness("grading")
    lists = {"FAIL_TO_PASS": verifier.must_pass, "PASS_TO_PASS": verifier.must_not_fail}
    spec = TestSpec(task_id, "", [], "", verifier.version, **lists, log_parser=verifier.log_parser)
    with tempfile.NamedTemporaryFile("w", errors="replace", prefix="swe-events-log-") as file:
        file.write("\n".join(line[:_MAX_LINE] for line in log.split("\n")))
        file.flush()
        try:
            statuses, is_complete = grading.get_logs_eval(spec, file.name)
        except (ValueError, LookupError, SyntaxError) as error:  # A parser may raise on a log that it does not expect.
            return replace(Score.zero(f"the log cannot be read: {error}"), lack=f"{verifier.log_parser}: {error}")
    kind = grading.EvalType.FAIL_ONLY if verifier.fail_only else grading.EvalType.PASS_AND_FAIL
    report = grading.get_eval_tests_report(statuses, lists, eval_type=kind)
    named = {test: statuses.get(test) for tests in lists.values() for test in tests}
    if not is_complete:
        score = Score.zero("the tests did not finish, or their exit code contradicts their log")
    elif grading.get_resolution_status(report) == grading.ResolvedStatus.FULL.value:
        score = _PASSED
    else:
        failing = report["FAIL_TO_PASS"]["failure"] + report["PASS_TO_PASS"]["failure"]
        score = Score.failing(failing, (named[failing[0]] or "did not run").lower())
    return _guarded(score, named, statuses, canary, log.partition(grading.START_TEST_OUTPUT)[2])


def by_expected_statuses(expected: Mapping[str, str], log: str) -> Score:
    """Score as R2E-Gym does: the tests that ran, and their statuses, must be exactly those expected."""
    statuses = from_r2e_log(log)
    for test in sorted(expected.keys() | statuses.keys()):
        if statuses.get(test) != expected.get(test):
            score = Score.zero(f"{test} is {statuses.get(test, 'missing')}, and not {expected.get(test, 'missing')}")
            return score if statuses else with_lack(score, log)
    return _PASSED


def by_exit_code(result: CommandResult) -> Score:
    if not result.exit_code:
        return _PASSED
    return with_lack(Score.zero(f"the tests ended with exit code {result.exit_code}"), result.output)


def by_reward_file(as_json: bytes | None, as_text: bytes | None, log: str, has_reference: bool) -> Score:
    """Score as Harbor does, by `reward.json` or else `reward.txt`, clamped to [0, 1].

    Of several rewards, the one named `reward` counts, or else their mean.
    """
    with suppress(ValueError, TypeError, OverflowError, RecursionError):
        value = (as_text or b"")[:10_000] if as_json is None else json.loads(as_json[:10_000])
        if isinstance(value, dict):
            value = value["reward"] if "reward" in value else statistics.fmean(value.values())
        if math.isfinite(float(value)):
            reward = min(max(float(value), 0.0), 1.0)
            score = Score(reward, Verdict(passed=reward == 1, detail=f"the tests gave {reward:g}" * (reward < 1)))
            # To install a tool may be the task itself, and only a reference solution can show that it is not.
            return with_lack(score, log, (NO_NETWORK, NO_TOOL) if has_reference else (NO_NETWORK,))
    return with_lack(Score.zero("the tests wrote no number to /logs/verifier/reward.txt"), log)


def with_lack(score: Score, log: str, signs: tuple[re.Pattern[str], ...] = (NO_NETWORK, NO_TOOL)) -> Score:
    """The score, with the first line of the log that tells of a missing network or tool, if it is a failing one."""
    for found in filter(None, (sign.search(log) for sign in signs if not score.passed)):
        line = log[log.rfind("\n", 0, found.start()) + 1 :].partition("\n")[0]
        return replace(score, lack=line.strip()[:300])
    return score


def _guarded(
    score: Score, named: Mapping[str, str | None], statuses: Mapping[str, str], canary: str, log: str
) -> Score:
    """Overrule a score if the canary passed, and note what a second look at it needs."""
    of_canary = {status.lower() for name, status in statuses.items() if canary and canary in name}
    if "passed" in of_canary:
        return Score.zero("a test that cannot pass was reported as passed", "forge-results")
    spared = {test for test, status in named.items() if status in _SPARING}
    if canary and not of_canary & {"failed", "error"}:
        spared.add(CANARY)
    score = replace(score, spared=frozenset(spared))
    return score if any(named.values()) else with_lack(score, log)
