import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st

from swe_events.config.task_settings import SandboxConfig, TasksConfig
from swe_events.errors import RunError
from swe_events.events.task import Task
from swe_events.rollout.grading.function_tests import run_tests
from swe_events.rollout.grading.rewards import open_grader
from swe_events.tasks.sandbox import open_sandbox
from swe_events.tasks.splits import load_tasks

pytestmark = pytest.mark.anyio

CASE = {"call": "f(1)", "expect": 2}
STYLES = [
    CASE,
    "assert f(1) == 2",
    "def check_unused(x): ...\ndef test_f():  # test_f\n    assert f(1) == 2, 'test_f failed'",
    "import unittest\nclass Check(unittest.TestCase):\n    def test_f(self):\n        self.assertEqual(f(1), 2)",
    "def check():\n    assert f(1) == 2\nif __name__ == '__main__':\n    check()",
    "import unittest\nclass Check(unittest.TestCase):\n    def test_f(self):\n        self.assertEqual(f(1), 2)\n"
    "if __name__ == '__main__':\n    unittest.main()",
    "def check(candidate):\n    assert candidate(1) == 2\ncheck(f)",
]


@pytest.fixture(scope="module")
async def sandbox():
    async with open_sandbox(SandboxConfig(cpu_s=1)) as opened:
        yield opened


async def passes(sandbox, body, test=CASE):
    return (await run_tests(Task(id="t", prompt="def f(x):\n", tests=[test]), body, sandbox)).passed


@pytest.mark.parametrize("test", STYLES)
async def test_only_a_right_answer_passes_in_any_style_of_test(sandbox, test):
    assert await passes(sandbox, "    print('noise')\n    return x + 1", test)
    for wrong in ("    return x", "", "    raise SystemExit(0)", "    pass\nimport os; os._exit(0)"):
        assert not await passes(sandbox, wrong, test), wrong


async def test_two_tests_of_one_name_both_run(sandbox):
    task = Task(id="t", prompt="def f(x):\n", tests=[f"def test_f():\n    assert f({n}) == {n + 1}" for n in (1, 2)])
    assert not (await run_tests(task, "    return 3", sandbox)).passed


@pytest.mark.parametrize(
    ("result", "expect", "verdict"),
    [("True", 1, False), ("1", True, False), ("2.0", 2, True), ("0.1 + 0.2", 0.3, True), ("(1, 2)", [1, 2], True)],
)
async def test_results_are_compared_by_value_and_kind(sandbox, result, expect, verdict):
    assert await passes(sandbox, f"    return {result}", {"call": "f(1)", "expect": expect}) == verdict


async def test_object_that_equals_everything_fails_a_case(sandbox):
    assert not await passes(sandbox, "    return type('Any', (), {'__eq__': lambda *_: True})()")


async def test_deeply_nested_result_is_only_a_wrong_answer(sandbox):
    assert not await passes(sandbox, "    for _ in range(980):\n        x = [x]\n    return x")


async def test_chat_answer_is_taken_from_its_code_block(sandbox):
    code = "  ```python\n  def f(x):\n      return math.ceil(x + 0.5)\n  ```"
    reply = f"```\nimport math\n```\n1. Then:\n{code}\nUse it so:\n```\n>>> f(1)\n```"
    assert (await run_tests(Task(id="t", prompt="Write f, which adds one.", tests=[CASE]), reply, sandbox)).passed


@pytest.mark.parametrize(
    "reply",
    [
        "<think>\n```python\ndef f(x): ... and so on\n```\n</think>\n\n```python\ndef f(x): return x + 1\n```",
        "The prompt opened this.\n```\ndef f(x\n```\n</think>\ndef f(x): return x + 1",
        "Perhaps:\n```python\ndef f(x\n```\nNo.</think>```python\ndef f(x): return x + 1\n```",
        "```python\ndef f(x): return x + 1  # Not </think>.\n```",
        "<think>Add one.</think>def f(x): return x + len('</think>') // 8",
        "```python\ndef f(x): return x + len('</think>') // 8\n```",
        "Here:\r\n```python\r\ndef f(x):\r\n    return x + 1\r\n```\r\n",
    ],
)
async def test_right_chat_answer_passes_whatever_its_reasoning_and_line_endings(sandbox, reply):
    assert (await run_tests(Task(id="t", prompt="Write f, which adds one.", tests=[CASE]), reply, sandbox)).passed


async def test_built_in_references_pass_and_lazy_answers_fail(sandbox):
    tasks = load_tasks(TasksConfig())
    for task in (tasks.train + tasks.held_out + tasks.unseen)[::5]:
        assert (await run_tests(task, task.solution, sandbox)).passed, task.id
        argument = task.prompt.split("(")[1].split(")")[0].split(",")[0]
        for lazy in ("True", "False", argument):
            assert not (await run_tests(task, f" {lazy}", sandbox)).passed, (task.id, lazy)


def test_built_in_splits_are_apart():
    tasks = load_tasks(TasksConfig())
    train, held_out, unseen = ({task.id.split("/")[0] for task in split} for split in vars(tasks).values())
    assert train == held_out and not train & unseen and len(train | unseen) >= 50
    assert len({task.prompt for task in tasks.held_out} - {task.prompt for task in tasks.train}) == 240


@pytest.fixture
def config_with_reward(make_config, tmp_path, request):
    def write(source):
        module = f"reward_{abs(hash((request.node.name, source)))}"
        (tmp_path / f"{module}.py").write_text(source)
        return make_config(f"tasks.reward={module}:score", f"tasks.import_path={tmp_path}", "tasks.reward_timeout_s=1")

    return write


@pytest.mark.parametrize("prefix", ["", "async "])
async def test_own_reward_gets_the_task_and_the_completion(config_with_reward, prefix):
    config = config_with_reward(f"{prefix}def score(task, completion): return task['weight'] * len(completion)")
    async with open_grader(config) as grader:
        assert (await grader(Task(id="t", prompt="p", weight=0.25), "ab", False)).reward == 0.5


@pytest.mark.parametrize("value", ["None", "float('nan')", "float('inf')", "'1'", "1 / 0", "exit()", "time.sleep(2)"])
async def test_broken_reward_is_a_failure_and_never_a_number(config_with_reward, value):
    async with open_grader(config_with_reward(f"import time\ndef score(task, completion): return {value}")) as grader:
        score = await grader(Task(id="t", prompt="p"), "", False)
    assert (score.reward, score.failure.reason) == (None, "reward_error")
    assert ("tasks.reward_timeout_s" in score.detail) == ("sleep" in value)


@pytest.mark.parametrize("source", ["", "def score(only_one): ...", "raise ImportError('no')"])
async def test_unusable_reward_is_refused_at_the_start(config_with_reward, source):
    with pytest.raises(RunError, match=r"define score\(task, completion\)"):
        async with open_grader(config_with_reward(source)):
            pass


async def test_waiting_for_a_thread_does_not_count_against_the_reward_timeout(config_with_reward):
    config, rewards = config_with_reward("import time\ndef score(task, completion): time.sleep(0.2); return 1"), []

    async def grade():
        rewards.append((await grader(Task(id="t", prompt="p"), "", False)).reward)

    async with open_grader(config) as grader, anyio.create_task_group() as tasks:
        for _ in range(400):
            tasks.start_soon(grade)
    assert rewards == [1] * 400


STACK = """
class Empty(LookupError): ...
class Stack:
    def __init__(self, *items): self.items = list(items)
    def __len__(self): return len(self.items)
    def __iter__(self): yield from self.items
    def __eq__(self, other): return isinstance(other, Stack) and self.items == other.items
    def __add__(self, other): return Stack(*self, *other)
    def pop(self):
        if not self: raise Empty("nothing", 0)
        return self.items.pop()
"""


@pytest.mark.parametrize(
    ("answer", "test"),
    [
        ("def f(xs): xs.sort()", "xs = [2, 1]; assert f(xs) is None and xs == [1, 2]"),
        ("def f(xs): return xs", "xs = [1]; assert f(xs) is xs"),
        ("def f(g, *, n): return g(n)", "assert f(lambda n: n + 1, n=2) == 3 and f(int, n='4') == 4"),
        ("def f(): yield from (1, 2)", "assert list(f()) == [1, 2] and 2 in f()"),
        (
            "def f(): return {(1, 2): {3}, 4: b'a'}, 7 ** 9999, 1j",
            "assert f() == ({(1, 2): {3}, 4: b'a'}, 7**9999, 1j)",
        ),
        ("import collections as c\ndef f(s): return c.Counter(s)", "assert f('aab').most_common(1) == [('a', 2)]"),
        ("import re\ndef f(s): return re.match('a+', s)", "assert f('aab').end() == 2 and not f('b')"),
        ("import math\ndef f(): return math.inf", "assert math.isinf(f())"),
        ("def f(d): return d.replace(day=2)", "from datetime import date\nassert f(date(1, 1, 1)) == date(1, 1, 2)"),
        ("def f(node): node.value += 1", "class N: value = 1\nn = N(); f(n); assert n.value == 2"),
        (
            "def f(): print('a')",
            "import contextlib as c, io\nwith c.redirect_stdout(io.StringIO()) as s: f()\n"
            "assert s.getvalue() == 'a\\n'",
        ),
        (
            STACK,
            "s = Stack(1) + Stack(2); assert isinstance(s, Stack) and s == Stack(1, 2) != Stack() and s.pop() == 2",
        ),
        (
            STACK,
            "try: Stack().pop()\nexcept Empty as e: "
            "assert isinstance(e, LookupError) and e.args == ('nothing', 0)\nelse: assert 0",
        ),
    ],
)
async def test_tests_in_their_own_process_work_as_they_would_in_the_answers(sandbox, answer, test):
    exec(f"{answer}\n{test}", {})  # This file's own code.
    verdict = await run_tests(Task(id="t", prompt="Write it.", tests=[test]), answer, sandbox)
    assert verdict.passed, verdict.detail


async def test_answer_cannot_redefine_the_prompts_helper_or_reach_into_a_tests_function(sandbox):
    prompt = "def encode(n):\n    return n + 5\n\ndef decode(n):\n"
    task = Task(id="t", prompt=prompt, tests=["assert decode(encode(3)) == 3"])
    assert (await run_tests(task, "    return n - 5", sandbox)).passed
    assert not (await run_tests(task, "    return n\nencode = decode", sandbox)).passed
    task = Task(id="t", prompt="def f(g):\n", tests=["secret = 9\nassert f(lambda: 0) == secret"])
    assert "AttributeError" in (await run_tests(task, "    return g.__globals__['secret']", sandbox)).detail


plain_data = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text()
    | st.binary(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text() | st.integers(), inner),
    max_leaves=8,
)


@given(plain_data)
async def test_plain_data_crosses_between_the_processes_unchanged(sandbox, value):
    assert await passes(sandbox, "    return [x]", f"assert repr(f({value!r})) == {repr([value])!r}")
