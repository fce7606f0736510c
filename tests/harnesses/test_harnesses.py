"""Each shipped config, with its real program in the loop. `tests/harnesses/run` installs those."""

import os

import pytest

from swe_events.config import load_config
from tests.agents.test_multi_turn import BUG, EXAMPLES, FIX, SUBMIT, assert_trains_with_a_ratio_of_one, rollout
from tests.talker import make_talker, tool_call

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.integration,
    pytest.mark.skipif("SWE_EVENTS_TEST_HARNESSES" not in os.environ, reason="run tests/harnesses/run"),
]

TOOLS = {
    "harnesses/codex": ("exec_command", "cmd", {}),
    "harnesses/opencode": ("bash", "command", {"description": "Fix"}),
    "harnesses/qwen-code": ("run_shell_command", "command", {"is_background": False}),
    "harnesses/openhands": ("terminal", "command", {"security_risk": "LOW"}),
    "mini-swe-agent/config": ("bash", "command", {}),
}
"""Each harness's shell tool, its parameter for the command, and its other arguments."""


@pytest.mark.parametrize("sandbox", ["bubblewrap", pytest.param("podman", marks=pytest.mark.podman)])
@pytest.mark.parametrize("name", TOOLS)
async def test_harness_edits_a_repository_and_its_episode_is_trained(tmp_path, request, name, sandbox):
    tool, parameter, others = TOOLS[name]
    [edit] = tool_call(tool, **{parameter: FIX}, **others)
    edits = [[edit.replace(": ", ":" + " " * spaces, 1)] for spaces in range(30)]  # One choice would have no gradient.
    ending = tool_call("bash", command=SUBMIT) if name.startswith("mini") else ["Done."]
    model = make_talker(tmp_path / "model", edits, after_tools=ending, skims=True)
    image = request.getfixturevalue("image") if sandbox == "podman" else None
    task = BUG.model_copy(update={"repository": BUG.repository.model_copy(update={"image": image})})
    config = load_config(EXAMPLES / f"{name}.toml", ["model.device=cpu", "agent.max_turns=4", "agent.timeout_s=200"])
    events = await rollout(config, model, task, size=2)
    assert not events[-1].failure, events[-1].failure.detail
    for each in assert_trains_with_a_ratio_of_one(model, events, within=1e-5):
        assert (each.reward, each.finish_reason, len(each.turns), len(each.segments)) == (1, "stop", 2, 1)
