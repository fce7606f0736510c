"""A small project with a bug, as each kind of repository task."""

import shutil
import sys

import pytest

from swe_events.events.task import Task

needs_bubblewrap = pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")
WITH_PYTEST = f"sandbox.tools=['{sys.prefix}']"

OLD_TESTS = "from stats import mean\n\n\ndef test_one():\n    assert mean([4]) == 4\n"
NEW_TESTS = OLD_TESTS + "\n\ndef test_two():\n    assert mean([1, 2]) == 1.5\n"
FILES = {
    "stats.py": "def mean(values):\n    return sum(values) // len(values)\n",
    "tests/test_stats.py": OLD_TESTS,
    "pyproject.toml": '[project]\nname = "stats"\n',
    "package.json": "{\n}\n",
    "README.md": "Use curl to fetch data.\n",
}
FIX = "sed -i 's://:/:' stats.py"
VERIFIER = {
    "command": "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 python -m pytest tests/test_stats.py",
    "files": {"tests/test_stats.py": NEW_TESTS},
    "must_pass": ["tests/test_stats.py::test_two"],
    "must_not_fail": ["tests/test_stats.py::test_one"],
}
TEST_PATCH = """diff --git a/tests/test_stats.py b/tests/test_stats.py
--- a/tests/test_stats.py
+++ b/tests/test_stats.py
@@ -4,2 +4,6 @@
 def test_one():
     assert mean([4]) == 4
+
+
+def test_two():
+    assert mean([1, 2]) == 1.5
"""
EVAL_SCRIPT = f"""#!/bin/bash
set -uxo pipefail
git status
git show
git checkout HEAD tests/test_stats.py
git apply -v - <<'EOF_1'
{TEST_PATCH}
EOF_1
: '>>>>> Start Test Output'
PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 python -m pytest -rA tests/test_stats.py
: '>>>>> End Test Output'
git checkout HEAD tests/test_stats.py
"""
OFFICIAL = {"command": EVAL_SCRIPT, "patch": TEST_PATCH, "files": {}, "log_parser": "parse_log_pytest"}


def stats_task(image=None, **verifier):
    repository = {"files": FILES, "image": image, "verifier": VERIFIER | verifier}
    return Task(id="stats", prompt="mean rounds down.", repository=repository)


def write_folder(folder, files):
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(text.encode())
    return folder


def harbor_folder(folder, settings="", **files):
    check = (
        '[ "$(cat /app/count.txt)" = "$(cat /tests/expected)" ] && r=1 || r=0; echo $r > /logs/verifier/reward.txt\n'
    )
    usual = {
        "task.toml": f'version = "1.0"\n[verifier]\ntimeout_sec = 20.0\n{settings}',
        "instruction.md": "<!-- a canary -->\r\nWrite the number of lines of data.txt to count.txt.\r\n",
        "environment/data.txt": "a\nb\nc\n",
        "tests/test.sh": "#!/bin/bash\r\n" + check,
        "tests/expected": "3\n",
        "solution/solve.sh": "#!/bin/bash\nbash /solution/count.sh > count.txt\n",
        "solution/count.sh": "wc -l < data.txt\n",
    }
    return write_folder(folder, usual | files)
