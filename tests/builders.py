"""Events made by hand, for tests that need no model."""

import numpy as np

from swe_events.events import (
    Assignment,
    Costs,
    ExpertChoices,
    Failure,
    KeepSets,
    Masks,
    Routing,
    Sampling,
    Segment,
    StepSettings,
    Trajectory,
)
from swe_events.events.task import Task
from swe_events.run_state.eval_episodes import TaskEpisodes, write_episodes
from swe_events.run_state.evaluations import Evaluation

SAMPLING = Sampling(temperature=1, top_p=0.9, top_k=8, max_new_tokens=4, seed=0)
STEP_SETTINGS = StepSettings(learning_rate=1e-3, weight_decay=0, max_grad_norm=1, max_ratio=2, micro_batch_tokens=512)


def episode_events(
    group, index, *, attempt="a", size=2, reward=1.0, version=0, run_id="run", kept=(3, 4), experts=None
):
    """An episode's masks and trajectory. A reward of None is a failure of the grader."""
    keep_sets = KeepSets.from_lists([[5, *kept], [2]])
    place = {"run_id": run_id, "group": group, "attempt": attempt, "index": index}
    name = f"{group}-{attempt}-{index}"
    segment = Segment(
        token_ids=[3, 8 + index % 8, 5, 2],
        loss_mask=[0, 0, 1, 1],
        log_probs=[-1.0, 0.0],
        versions=[{"version": version, "start": 0, "end": 2}],
    )
    choices = experts and ExpertChoices(np.array(experts, np.uint8))
    trajectory = Trajectory(
        id=name,
        **place,
        group_size=size,
        task_id="task",
        task_hash="0",
        completion=" x",
        reward=reward,
        failure=Failure(reason="reward_error", detail="it raised") if reward is None else None,
        finish_reason="stop",
        sampling=SAMPLING,
        costs=Costs(),
        masks_hash=keep_sets.hash,
        routing_hash=choices and choices.hash,
        segments=[segment],
    )
    routing = [Routing(id=f"{name}.routing", **place, experts=choices)] if choices else []
    return [Masks(id=f"{name}.masks", **place, keep_sets=keep_sets), *routing, trajectory]


def group_events(group, rewards=(1.0, 0.0), **options):
    episodes = (episode_events(group, n, size=len(rewards), reward=each, **options) for n, each in enumerate(rewards))
    return [event for events in episodes for event in events]


def record_evaluation(store, version, events=None):
    """Store an evaluation of one held-out task, with the episodes of a group's `events`. Returns that task."""
    key = f"evals/{version:08d}-{0:016d}.json"
    episodes = [event for event in events or group_events(0, run_id="eval") if isinstance(event, Trajectory)]
    task = TaskEpisodes(version=version, task_id="kept", split="held_out", prompt="Say.", episodes=episodes)
    write_episodes(store, key, [task])
    rates = {"tasks": 1, "pass_rate": 1, "low": 0.207, "high": 1, "greedy_pass_rate": 1, "ungraded": 0}
    store.put(key, Evaluation(**rates, version=version, samples=2, unseen=None).to_bytes())
    return task


def assignment(group, run_id="run", task=None, size=2, sampling=SAMPLING):
    task = task or Task(id="task", prompt="#ab\ndef f(x):\n    return", tests=["assert f(7) == 7"])
    return Assignment(
        id=f"group-{group}", run_id=run_id, group=group, group_size=size, min_version=0, task=task, sampling=sampling
    )
