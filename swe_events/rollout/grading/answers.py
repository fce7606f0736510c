"""Turn an answer that is given as text, a diff or a shell script, into changes to a workspace's files."""

import re

import anyio.to_thread

from swe_events.rollout.workspace.changes import Changes, UnusableChanges, changes_of_diffs
from swe_events.rollout.workspace.workspace import Workspace, resolved

_DIFF = re.compile(r"^(diff --git |--- .*\n\+\+\+ .*\n@@ )", re.MULTILINE)
_HERE_DOCUMENT = re.compile(r"^[^-+ @\n].*<<", re.MULTILINE)
_LOG_CHARACTERS = 4000
_TIMEOUT_S = 600
# What SWE-bench's harness tries after a plain `git apply`, each time from a clean tree.
_APPLY_LOOSELY = """
diff=/solution/answer.diff
for apply in "git apply --3way" "git apply --reject" "patch --batch --forward --fuzz=5 --no-backup-if-mismatch -p1 -i"
do
    git reset --quiet --hard; git clean --quiet -fd
    $apply $diff && exit
done
git apply --check --reverse $diff
"""


def is_diff(answer: str) -> bool:
    """Whether a solution is a diff rather than a shell script. A script with a diff in a here-document is a script."""
    found = _DIFF.search(answer)
    return bool(found and not _HERE_DOCUMENT.search(answer, 0, found.start()))


async def changes_of_answer(answer: str, workspace: Workspace) -> tuple[Changes, str]:
    """Return the file changes that `answer` makes, and its output if it is a script. `workspace` must be unmodified."""
    if not answer.strip():
        return {}, ""
    text = answer.encode(errors="replace").decode()
    if is_diff(answer):
        return await _changes_of_diff(text, workspace), ""
    repository = workspace.repository
    is_reference = answer == workspace.task.solution
    await workspace.mount("/solution", (repository.solution_files if is_reference else {}) | {"solve.sh": text})
    # Record the script for the cheating check. Mentioning /solution is cheating, so strip it from the reference script.
    workspace.commands.append(answer.replace("/solution", "") if is_reference else answer)
    result = await workspace.run_script(
        '"$(command -v bash || echo sh)" /solution/solve.sh',
        max(_TIMEOUT_S, repository.verifier.timeout_s, repository.timeout_s or 0),
        env=resolved(repository.solution_env, workspace.config.sandbox.pass_env) if is_reference else {},
    )
    return await workspace.changes(), result.text()[-_LOG_CHARACTERS:]


async def _changes_of_diff(diff: str, workspace: Workspace) -> Changes:
    """Apply a diff strictly, or else as loosely as SWE-bench does. `patch` can run programs, so it is sandboxed."""
    try:
        changes = await anyio.to_thread.run_sync(changes_of_diffs, workspace.snapshot.folder, diff)
    except UnusableChanges:
        await workspace.mount("/solution", {"answer.diff": diff.removesuffix("\n") + "\n"})
        if (await workspace.run_script(_APPLY_LOOSELY, _TIMEOUT_S)).exit_code:
            raise
        return await workspace.changes()
    if workspace.repository.in_image:
        await workspace.runtime.write(changes)
    return changes
