"""Where a single reply ends, and which part of it is graded."""

import pytest

from swe_events.events import Sampling
from swe_events.events.task import Case, Task
from swe_events.models.tokenizer import Tokenizer
from swe_events.rollout.agents.factory import agent_with_own_engine
from swe_events.rollout.agents.single_turn import SingleTurnAgent
from swe_events.rollout.grading.rewards import open_grader
from tests.builders import SAMPLING
from tests.byte_tokenizer import write_byte_tokenizer
from tests.scripted import ScriptedEnginePool
from tests.talker import make_talker

pytestmark = pytest.mark.anyio

TASK = Task(id="half", prompt="Write half(n).", tests=[Case(call="half(3)", expect=1.5)])
RIGHT = "```python\ndef half(n):\n    return n / 2\n```"
GREEDY = Sampling(temperature=0.1, top_p=1, top_k=1, max_new_tokens=12, seed=0)


@pytest.mark.parametrize("named_by", ["tokenizer", "template"])
async def test_reply_stops_at_an_end_token_that_the_models_configs_omit(make_config, tmp_path, named_by):
    folder = make_talker(tmp_path / "model", [[RIGHT]])
    for name in ("config.json", "generation_config.json"):
        text = (folder / name).read_text()
        assert '"eos_token_id": 257' in text
        (folder / name).write_text(text.replace('"eos_token_id": 257', '"eos_token_id": 256'))
    if named_by == "template":
        path = folder / "tokenizer_config.json"
        path.write_text(path.read_text().replace("<|im_end|>", "<|im_start|>"))
    async with agent_with_own_engine(make_config(), folder, 0) as agent:
        [rollout] = await agent.rollout(TASK, [GREEDY], 0)
    assert (rollout.completion, rollout.generation.token_ids[-1], rollout.score.reward) == (RIGHT, 257, 1)


class OneTurnPool(ScriptedEnginePool):
    async def generate(self, prompt, samplings, stop, min_version):
        return await super().generate(prompt, samplings, stop, min_version, None, 0)


async def test_only_what_the_proxy_would_call_the_answer_is_graded(make_config, tmp_path):
    cases = [  # How the prompt ends, the reply, and its reward.
        ("<think>", f"Easy.</think>{RIGHT}", 1),
        ("<think>", f"Perhaps:\n{RIGHT}\nNo.</think>I give up.", 0),
        ("<think>", f"Never closed:\n{RIGHT}", 0),
        ("<think></think>", f"{RIGHT}\nI had no need of </think> here.", 1),
        ("{# [THINK] #}", f"[THINK]\n{RIGHT}\n[/THINK]I give up.", 0),
        ("{# [THINK] #}", f"[THINK]\n```\ndef half(\n```\n[/THINK]{RIGHT}", 1),
    ]
    async with open_grader(make_config()) as grader:
        for ending, reply, reward in cases:
            source = "{# </think> #}{{ messages[0].content }}" + ending
            tokenizer = Tokenizer(write_byte_tokenizer(tmp_path, source, special=["[THINK]", "[/THINK]"]))
            agent = SingleTurnAgent(OneTurnPool(tokenizer, [reply]), grader)
            [rollout] = await agent.rollout(TASK, [SAMPLING.model_copy(update={"max_new_tokens": 200})], 0)
            assert (rollout.completion, rollout.score.reward) == (reply, reward)
