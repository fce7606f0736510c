"""The page in a real browser, on made-up logs."""

import re
import time
from functools import partial

import anyio.from_thread
import pytest
from playwright.sync_api import expect

from swe_events.bus import join_run
from swe_events.config.loading import to_toml
from swe_events.events import Costs, Dropped, Verdict
from swe_events.events.episodes import Turn
from tests.browser import CHROMIUM, open_page
from tests.builders import group_events, record_evaluation
from tests.story import Story

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")

DIFF = "diff --git a/calc.py b/calc.py\n@@ -1 +1 @@\n-old\n+new\n"


def episodes_of(group, run_id):
    """The first episode of group 5 is an agent's of 200 turns, and each group's third has no reward."""
    for event in group_events(group, (1.0, group / 100, None), run_id=run_id):
        told = {"task_id": f"task-{group % 4}", "task_set": "ab"[group % 2], "completion": f"answer{group}"}
        told |= {"costs": Costs(sampled_tokens=10 + group), "verdict": Verdict(passed=event.index == 0)}
        if event.id == "5-a-0":
            call = {"name": "bash", "arguments": '{"command": "echo a\\necho b"}'}
            turn = Turn(segment=0, inputs=[], content="", tool_calls=[call], finish_reason="stop", sampled_tokens=1)
            verdict = Verdict(passed=False, detail="test_a failed", failing_tests=["test_a", "test_b"])
            told |= {"turns": [turn] * 200, "completion": DIFF, "verdict": verdict}
        yield event.model_copy(update=told) if event.topic == "trajectories" else event


async def tell(config, story=None, steps=0, more=lambda story: []):
    async with join_run(config, "test") as bus:
        events = [] if story else (story := Story(bus.run_id, now=time.time() - 1000)).start()
        for _ in range(steps):
            for group in story.batch().groups:
                drop = {"group": group, "trajectory_ids": [f"{group}-a-2"], "reason": "reward_error", "replace": False}
                events += [*episodes_of(group, bus.run_id), Dropped(run_id=bus.run_id, epoch=0, **drop)]
            events += story.take(reward_by_set={"a": 0.25, "b": 0.75})
        await bus.publish(*events, *more(story))
        record_evaluation(bus.store, 2, episodes_of(9, "eval"))
        return story


@pytest.fixture
def publish():
    with anyio.from_thread.start_blocking_portal() as portal:
        yield lambda *arguments, **options: portal.call(partial(tell, *arguments, **options))


@pytest.fixture
def page():
    expect.set_options(timeout=30_000)
    with open_page() as page:
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        assert errors == []


def test_episodes_are_searched_and_followed_to_their_tasks_drops_and_evaluations(
    make_kafka_config, start_monitor, publish, page, tmp_path
):
    publish(config := make_kafka_config(), steps=30)
    url = str(start_monitor(config)[0].base_url)
    page.goto(url)
    expect(page.locator("#notices")).to_contain_text("The run is stopped. The command that started it resumes it.")
    expect(page.locator("#clusters")).to_contain_text("stopped")
    expect(page.locator("#set_reward figcaption")).to_have_text("● a● b")
    expect(page.locator("#held_out output")).to_have_text("step 2 · 100% (20.7% to 100%, 1 task)")

    page.locator("#held_out .u-over").click()
    expect(page.locator("#list h2")).to_have_text("Held out, version 2")
    page.locator("[data-episode]").nth(1).click()
    expect(page.locator("#episode")).to_contain_text("answer9")
    expect(page.locator("#verdict")).to_have_text("Not a pass, which takes a reward of 1")

    page.get_by_role("link", name="All 60 drops").click()
    page.get_by_role("link", name="group 54", exact=True).click()
    expect(page.locator("#list .chip")).to_have_count(3)
    expect(page.locator("#list .chip.dropped")).to_have_count(1)

    page.get_by_role("link", name="Episodes", exact=True).click()
    expect(page.locator("#list")).to_contain_text("1 to 50 of 180 episodes")
    page.locator("#filter-task_set").select_option("b")
    expect(page.locator("#list")).to_contain_text("of 90 episodes")
    page.locator("#sort-tokens").click()
    expect(page.locator("#sort-tokens")).to_have_text("Tokens ↓")
    expect(page.locator("#list tr").nth(1)).to_contain_text("answer59")
    page.screenshot(path=tmp_path / "search.png", full_page=True)
    page.locator("#filter-text").fill("test_a failed")
    page.keyboard.press("Enter")
    expect(page.locator("#list .chip")).to_have_count(1)

    page.locator("#list .chip").click()
    expect(page.locator("#episode details")).to_have_count(200)
    expect(page.locator("#episode details[open]")).to_have_count(6)
    expect(page.locator("#episode .row").first).to_contain_text("step 3 · task task-1 · 15 sampled tokens")
    expect(page.locator("#episode pre").nth(1)).to_have_text("test_a\ntest_b")
    expect(page.locator("#episode pre .good")).to_have_text("+new\n")
    expect(page.locator("#episode details pre").first).to_have_text("command: echo a\necho b")
    page.screenshot(path=tmp_path / "transcript.png", full_page=True)
    expect(page.locator(".token").first).not_to_be_in_viewport()
    page.get_by_role("link", name="segment 1").first.click()
    expect(page.locator(".token").first).to_be_in_viewport()

    page.locator("#episode").get_by_role("link", name="task-1").click()
    expect(page.locator("#list tr")).to_have_count(1 + 15)
    expect(page.locator("#task-reward canvas")).to_be_visible()

    page.goto(f"{url}#step=3&from=999")
    expect(page.locator("#list .row").last).to_have_text("4 episodes")
    expect(page.locator("#list .chip.dropped")).to_have_count(2)
    page.locator("#next-step").focus()
    for step in (4, 5):
        page.keyboard.press("Enter")
        expect(page.locator("#list h2")).to_have_text(f"Step {step}")

    page.set_viewport_size({"width": 390, "height": 700})
    page.goto(f"{url}#step=1&episode=0-a-0")
    page.reload()
    expect(page.locator("#episode h2")).to_be_in_viewport()
    page.emulate_media(color_scheme="dark")
    token = page.locator(".token.sampled").first
    token.evaluate("token => token.style.setProperty('--shade', 'var(--heat)')")
    text, shade = (luminance(token.evaluate(f"t => getComputedStyle(t).{key}")) for key in ("color", "backgroundColor"))
    assert (text + 0.05) / (shade + 0.05) >= 4.5


def luminance(colour):
    channels = [int(each) / 255 for each in re.findall(r"\d+", colour)[:3]]
    linear = [each / 12.92 if each <= 0.04045 else ((each + 0.055) / 1.055) ** 2.4 for each in channels]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


def test_open_page_follows_a_step_a_dead_engine_and_another_run(
    make_kafka_config, start_monitor, publish, page, tmp_path
):
    story = publish(config := make_kafka_config(), steps=2, more=lambda story: [story.batch()])
    http, monitor = start_monitor(config)
    page.goto(f"{http.base_url}#step=3&episode=0-a-1")
    expect(page.locator("#list")).to_contain_text("The trainer is at this step.")
    story.now = time.time()
    publish(config, story, steps=1, more=lambda story: [*story.heartbeats(), story.status(None, error="it is gone")])
    expect(page.locator("#list .chip")).to_have_count(6)
    expect(page.locator("#next-step")).to_have_count(0)
    expect(page.locator("#notices")).to_contain_text("No engine is current: it is gone.")
    expect(page.locator("#clusters")).to_contain_text("serves no version")
    expect(page.locator("#episode")).to_contain_text("answer0")

    monitor.kill()
    monitor.wait()
    (tmp_path / "first.toml").write_text(to_toml(config, tmp_path))
    publish(other := make_kafka_config(f"name={config.name}-2", f"store.url={tmp_path / 'other'}"), steps=0)
    start_monitor(other, f"--set=monitor.port={http.base_url.port}", "--compare", tmp_path / "first.toml")
    expect(page.locator("#name")).to_have_text(other.name)
    expect(page.locator("#episode")).to_contain_text("the log has no episode 0-a-1")
    publish(other, steps=1)
    expect(page.locator("#reward figcaption")).to_have_text(f"● {other.name}● {config.name}")
