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

REPLIES = {
    "harnesses/codex": (tool_call("exec_command", cmd=FIX), ["Done."]),
    "harnesses/opencode": (tool_call("bash", command=FIX, description="Fix"), ["Done."]),
    "harnesses/qwen-code": (tool_call("run_shell_command", command=FIX, is_background=False), ["Done."]),
    "harnesses/openhands": (tool_call("terminal", command=FIX, security_risk="LOW"), ["Done."]),
    "mini-swe-agent/config": (tool_call("bash", command=FIX), tool_call("bash", command=SUBMIT)),
}


@pytest.mark.parametrize("sandbox", ["bubblewrap", pytest.param("podman", marks=pytest.mark.podman)])
@pytest.mark.parametrize("name", REPLIES)
async def test_harness_edits_a_repository_and_its_episode_is_trained(tmp_path, request, name, sandbox):
    edit, ending = REPLIES[name]
    model = make_talker(tmp_path / "model", [edit], after_tools=ending, skims=True)
    image = request.getfixturevalue("image") if sandbox == "podman" else None
    task = BUG.model_copy(update={"repository": BUG.repository.model_copy(update={"image": image})})
    config = load_config(EXAMPLES / f"{name}.toml", ["model.device=cpu", "agent.max_turns=4", "agent.timeout_s=200"])
    events = await rollout(config, model, task, size=2)
    assert not events[-1].failure, events[-1].failure.detail
    for each in assert_trains_with_a_ratio_of_one(model, events, within=1e-5):
        assert (each.reward, each.finish_reason, len(each.turns), len(each.segments)) == (1, "stop", 2, 1)
