"""Errors that a user can act on, and functions that reduce any error to one line."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError

REFUSED_EXIT_CODE = 2
"""The exit code for a `RunError` other than an `Outage`. Restarting the process would not help."""
SUPERVISED = "SWE_EVENTS_SUPERVISED"
"""An environment variable that `swe-events run` sets to make the services it starts log fatal errors as JSON."""


class RunError(Exception):
    """An error whose message gives the cause and the fix in one line. The command line prints it with no traceback."""


class Outage(RunError):
    """An error that a restart can help with, as when the broker or the store is unavailable and may come back."""


def root_cause(error: BaseException) -> BaseException:
    """Unwrap the exception groups that task groups raise, preferring a `RunError`."""
    while isinstance(error, BaseExceptionGroup):
        error = (error.subgroup(RunError) or error).exceptions[0]
    return error


def one_line(error: BaseException, limit: int = 300) -> str:
    """The error's message on one line of at most `limit` characters, led by its type unless it is a `RunError`."""
    text = " ".join(str(error).split())
    if not isinstance(error, RunError):
        text = f"{type(error).__name__}: {text}".removesuffix(": ")
    return text if len(text) <= limit else text[: limit - 3] + "..."


def printable(text: str) -> str:
    """Text from the log, escaped if it could send codes to a terminal."""
    return text if text.isprintable() else ascii(text)


def first_problem(error: ValidationError) -> str:
    """Format pydantic's first validation error as `dotted.key: message`."""
    key, message = first_problem_parts(error)
    return f"{key}: {message}" if key else message


def first_problem_parts(error: ValidationError) -> tuple[str, str]:
    """The dotted key and the message of pydantic's first validation error."""
    problem = error.errors()[0]
    key = ".".join(str(part) for part in problem["loc"])
    return key, problem["msg"].removeprefix("Value error, ")
