import json

import anyio.to_thread
import pytest

from tests.contract.servers import needs_sglang, sglang_server
from tests.harness import cli
from tests.talker import make_talker

pytestmark = [pytest.mark.anyio, needs_sglang]

CODE = "```python\ndef f(x):\n    return {}\n```"


@pytest.mark.parametrize("route", ["completions", "chat"])
async def test_stock_sglang_gives_the_pass_rate_of_the_folder(route, make_config, tiny_model, tiny_tasks, tmp_path):
    model, tasks = tiny_model, tiny_tasks
    if route == "chat":
        model, tasks = make_talker(tmp_path / "model", [[CODE.format(each)] for each in "x1"]), tmp_path / "chat.json"
        rows = [{"id": n, "prompt": f"Write f, take {n}.", "tests": "assert f(7) == 7"} for n in range(50)]
        tasks.write_text(json.dumps(rows))

    def evaluate(subject):
        return json.loads(cli("eval", subject, "--tasks", tasks, "--samples=8", "--json").stdout)

    async with sglang_server(make_config(), model, tmp_path) as url:
        served = await anyio.to_thread.run_sync(evaluate, f"{url}/v1")
    own = evaluate(model)
    print(route, served["pass_rate"], own["pass_rate"], served["greedy_pass_rate"], own["greedy_pass_rate"])
    assert served["tasks"] == 50 and 0.2 < own["pass_rate"] < 0.8
    assert served["pass_rate"] == pytest.approx(own["pass_rate"], abs=0.1)  # Three standard errors.
