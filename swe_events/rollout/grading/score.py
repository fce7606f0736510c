"""The result of grading an episode. If our code or a user's grader fails, the reward is None, not 0."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from swe_events.events import Failure, Verdict
from swe_events.retry import Retry
from swe_events.tasks.sandbox import SandboxError

SANDBOX_TRIES = 3
_MAX_LISTED_TESTS = 100
BROKEN_GRADER = "grader_error"
"""The reason of a failure when a task's tests lack a tool or the network, whatever the answer."""


@dataclass(frozen=True)
class Score:
    """A reward and its verdict, or no reward and the failure that prevented grading."""

    reward: float | None
    verdict: Verdict | None = None
    failure: Failure | None = None
    parts: dict[str, float] = field(default_factory=dict)
    """The reward's named parts, if it has any, before their weights."""
    log: str = field(default="", compare=False, repr=False)
    """An excerpt of the test output, for a task with a repository."""
    spared: frozenset[str] = field(default=frozenset(), compare=False, repr=False)
    """The named tests that were skipped, or expected to fail."""
    lack: str = field(default="", compare=False, repr=False)
    """A line of the output that suggests that the tests failed for want of a tool or the network."""

    @property
    def detail(self) -> str:
        """The `detail` text of the failure, or else of the verdict."""
        outcome = self.failure or self.verdict
        return outcome.detail if outcome else ""

    @property
    def passed(self) -> bool:
        return bool(self.verdict and self.verdict.passed)

    @classmethod
    def of(cls, verdict: Verdict, log: str = "") -> "Score":
        """Reward 1 if the verdict passed, and 0 if not."""
        return cls(float(verdict.passed), verdict, log=log)

    @classmethod
    def failing(cls, tests: Sequence[str], first_status: str) -> "Score":
        """Reward 0, because these named tests did not pass."""
        detail = _shortened(f"{tests[0]} {first_status}")
        listed = [_shortened(test) for test in tests[:_MAX_LISTED_TESTS]]
        return cls.of(Verdict(passed=False, detail=detail, failing_tests=listed))

    @classmethod
    def zero(cls, detail: str, rule: str | None = None, log: str = "") -> "Score":
        """Reward 0, with the reason and the name of any cheating rule that was broken."""
        return cls.of(Verdict(passed=False, detail=_shortened(detail), rule=rule), log)


def _shortened(text: str) -> str:
    return text[:300].encode(errors="replace").decode()  # Replace invalid Unicode, as from a file name.


async def retry_on_sandbox_error(grade: Callable[[], Awaitable[Score]]) -> Score:
    """Try `grade` up to `SANDBOX_TRIES` times. If the sandbox fails every time, return a failure with no reward."""
    failures = (SandboxError, OSError)
    try:
        return await Retry(failures, tries=SANDBOX_TRIES).call_async(grade)
    except failures as error:
        return Score(None, failure=Failure(reason="sandbox_error", detail=str(error)))
