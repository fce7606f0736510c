"""Print each step's reward: python examples/subscriber.py RUN [--follow]"""

import sys

from swe_events.events import Step
from swe_events.streams import subscribe

for step in subscribe(sys.argv[1], Step, follow="--follow" in sys.argv):
    reward: float = step.metrics.reward
    print(f"step {step.step}: reward {reward:.2f} over {len(step.trajectory_ids)} episodes", flush=True)
