"""Writing a story to a real broker, and waiting for the monitor to show it."""

from swe_events.run_state.evaluations import Evaluation
from tests.builders import group_events
from tests.harness import eventually


async def publish_steps(bus, story, steps, **options):
    events = []
    for _ in range(steps):
        events += [event for group in story.batch().groups for event in group_events(group, run_id=bus.run_id)]
        events += story.take(**options)
    await bus.publish(*events)


def record_evaluation(store, version, rate):
    rates = {"tasks": 10, "pass_rate": rate, "low": 0, "high": 1, "greedy_pass_rate": rate, "ungraded": 0}
    store.put(f"evals/{version:08d}-0.json", Evaluation(**rates, version=version, samples=8, unseen=None).to_bytes())


async def overview_once(http, condition):
    """The first overview of a run that meets the condition. It has the curves too."""

    def overview():
        seen = http.get("/api/overview").json()
        return (
            seen["run"] and condition(seen := seen | {"curves": http.get("/api/curves").json()[0]["curves"]}) and seen
        )

    return await eventually(overview)
