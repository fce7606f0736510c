"""A live run of a shell agent that writes HTML, followed in a real browser."""

import json
import re
import signal

import httpx
import pytest
from playwright.sync_api import expect

from tests.browser import CHROMIUM, open_page
from tests.e2e.watching import child, read_to_step
from tests.harness import cli, json_lines, wait_until
from tests.talker import bash_call, make_talker

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")

HTML = "<img src=x onerror=\"document.title='owned'\"><script>document.title='owned'</script>"
SETTINGS = """
steps = 1000
model.device = "cpu"
eval.samples = 1
sampling = { group_size = 2, max_new_tokens = 8, temperature = 1.3, top_p = 0.99 }
trainer = { batch_groups = 1, learning_rate = 1e-4 }
agent = { max_turns = 4, context_tokens = 560, summary_tokens = 8, system_prompt = "", summary_prompt = "Sum up." }
"""


@pytest.fixture
def run(start, tmp_path):
    commands = ["sed -i s/-/+/ calc.py", "ls", "pwd", "seq 9999"]
    model = make_talker(tmp_path / "model", [[HTML, *bash_call(command)] for command in commands])
    repository = {"files": {"calc.py": "def f(x):\n    return x - 1\n"}, "verifier": {"module": "calc"}}
    task = {"prompt": "Fix calc.py.", "tests": [{"call": "f(1)", "expect": 2}], "repository": repository}
    tasks = [task | {"id": f"<b>{split}</b>", "split": split} for split in ("train", "held_out")]
    (tmp_path / "tasks.jsonl").write_text("".join(json.dumps(each) + "\n" for each in tasks))
    (tmp_path / "run.toml").write_text(SETTINGS)
    return start(
        "run", tmp_path / "run.toml", "--dir", tmp_path / "run", "--model", model, "--tasks", tmp_path / "tasks.jsonl"
    )


def test_live_run_is_followed_from_a_curve_to_a_token_and_markup_stays_text(run, tmp_path):
    url = next(line.split()[-1] for line in run.stdout if line.startswith("Dashboard at "))
    expect.set_options(timeout=60_000)
    read_to_step(run, 2)
    with open_page() as page:
        requests, errors = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.goto(url)
        expect(page.locator(".chart canvas")).to_have_count(8)
        shown = page.locator("#progress").inner_text()
        expect(page.locator("#progress")).not_to_have_text(shown)
        expect(page.locator("#clusters")).to_contain_text("local")
        expect(page.locator("#ledger")).to_contain_text("Trained")
        expect(page.locator("#live")).to_contain_text("<b>train</b>")

        page.locator("#reward .u-over").click(position={"x": 1, "y": 50})
        expect(page.locator("#list h2")).to_have_text("Step 1")
        expect(page.locator("#list h3")).to_have_text("<b>train</b>")
        name = (chip := page.locator("[data-episode]").first).get_attribute("data-episode")
        chip.click()
        logged, masks = (
            next(
                each
                for each in json_lines(cli("tail", tmp_path / "run", topic, "--from-start", "--json").stdout)
                if each["id"].startswith(name)
            )
            for topic in ("trajectories", "masks")
        )
        expect(page.locator("#verdict")).to_have_text("Passed" if logged["verdict"]["passed"] else "Failed")
        expect(page.locator("#episode .turn:not(#tokens)")).to_have_count(len(logged["turns"]))
        expect(page.locator("#episode")).to_contain_text("calls bash")
        expect(page.locator("#episode .summary").first).to_contain_text("Summary 1")
        expect(page.locator("#episode pre").filter(has_text=HTML).first).to_have_text(HTML)

        token, shades = page.locator(".token.sampled").nth(2), set()
        expect(page.locator(".token.sampled").first).to_have_text(HTML)
        token.click()
        told = re.search(r"log-prob (\S+) .* keep-set (\d+) · version (\d+)", page.locator("#token").inner_text())
        assert float(told[1]) == pytest.approx(logged["segments"][0]["log_probs"][2], rel=0.05)
        assert (int(told[2]), int(told[3])) == (len(masks["keep_sets"][2]), 0)
        for colouring in ("keep-set size", "weight version", "log-prob"):
            page.get_by_label("Colour by").select_option(label=colouring)
            shades.add(token.evaluate("token => getComputedStyle(token).backgroundColor"))
        assert len(shades) == 3

        backgrounds = set()
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
            page.screenshot(path=tmp_path / f"{scheme}.png", full_page=True)
        assert len(backgrounds) == 2
        assert page.locator("main img, main script, #list b").count() == 0 and "owned" not in page.title()
        assert errors == [] and all(each.startswith(url) for each in requests)

        child(run, "monitor").kill()
        assert any("The monitor stopped" in line for line in run.stdout)
        wait_until(lambda: httpx.get(url), ignoring=httpx.TransportError)
        page.reload()
        expect(page.locator(".token.sampled").first).to_have_text(HTML)
        child(run, "trainer").kill()
        expect(page.locator("#incidents")).to_contain_text("The trainer stopped with exit code -9")
        run.send_signal(signal.SIGINT)
        expect(page.locator("#notices")).to_contain_text("The monitor does not answer")
