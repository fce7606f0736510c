import subprocess
import sys

import pytest

from schemas.generate import ROOT
from swe_events.errors import RunError
from swe_events.events import Dropped, Masks, Metrics, Step
from swe_events.streams import subscribe
from tests.streams.story import ids

EXAMPLE = ROOT / "examples" / "subscriber.py"


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=120, check=True)


def test_ten_line_example_prints_each_step_once(story):
    assert len(EXAMPLE.read_text().splitlines()) <= 10
    printed = python(EXAMPLE, story).stdout
    assert printed == "step 1: reward 0.25 over 4 episodes\nstep 2: reward 0.50 over 4 episodes\n"


@pytest.mark.anyio
async def test_subscriber_gets_only_its_type_even_inside_an_event_loop(story):
    assert [drop.reason for drop in subscribe(str(story), Dropped)] == ["superseded", "stale"]
    first = next(subscribe(story, Masks, follow=True))
    assert (first.trajectory_id, first.keep_sets.to_lists()) == (ids(0)[0], [[5, 3, 4], [2]])


def test_script_that_leaves_a_subscription_open_exits_and_has_imported_no_torch(story):
    script = (
        "import sys; from swe_events.events import Step; from swe_events.streams import subscribe\n"
        "steps = subscribe(sys.argv[1], Step, follow=True); print(next(steps).step, 'torch' in sys.modules)"
    )
    result = python("-c", script, story)
    assert result.stdout == "1 False\n" and "Traceback" not in result.stderr


def test_what_cannot_be_subscribed_to_is_refused(tmp_path):
    with pytest.raises(RunError, match="holds no run"):
        next(subscribe(tmp_path, Step))
    with pytest.raises(TypeError, match="not the type of a topic's events"):
        subscribe(tmp_path, Metrics)
    with pytest.raises(ValueError, match="nothing to yield"):
        subscribe(tmp_path, Step, from_start=False)
