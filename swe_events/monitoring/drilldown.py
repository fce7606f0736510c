"""The dashboard's detail views: a step's groups, an evaluation's tasks, an episode, and its tokens.

The log is the run's Kafka topics. A group is the episodes sampled for one task, and a trajectory is an episode's
record, made of segments (token sequences). A token's keep-set is the ids that top-p sampling could have chosen in its
place. Keep-sets are in the `masks` topic.
"""

from itertools import groupby
from sqlite3 import Connection
from typing import Any

import anyio.to_thread
import orjson

from swe_events.bus import Bus, Position
from swe_events.errors import RunError
from swe_events.events import Event, Masks, Segment, Trajectory
from swe_events.monitoring.following import FollowedRun
from swe_events.monitoring.queries import ROWS_PER_PAGE, Row, episodes_where
from swe_events.run_state.eval_episodes import TaskEpisodes, episode_keys
from swe_events.run_state.evaluations import Evaluation
from swe_events.store.documents import read_document

EPISODES_PER_PAGE = 128
TOKENS_PER_PAGE = 4096
_WAIT_MS = 20
_EXCERPT_CHARACTERS = 200


class NotInTheLog(RunError):
    """The requested step, episode or token does not exist. The monitor answers with status 404."""


def step_page(db: Connection, step: int, start: int) -> Row:
    """A step's metrics and one page of its batch: whole groups, from the episode at index `start`.

    A group also shows those of its episodes that were dropped. Episodes that are not indexed yet are left out.
    """
    batch = db.execute("SELECT * FROM batches LEFT JOIN steps USING (step) WHERE step = ?", (step,)).fetchone()
    [last] = db.execute("SELECT coalesce(max(step), 0) FROM batches").fetchone()
    if not batch:
        raise NotInTheLog(f"there is no step {step}; the run has come to step {last}")
    all_ids = orjson.loads(batch["ids"])
    start = start if start < len(all_ids) else 0
    shaped_rewards = dict(zip(all_ids, orjson.loads(batch["shaped_rewards"]) or (), strict=False))
    shown = 0
    is_complete = True
    groups = []
    for number, ids in groupby(all_ids[start:], lambda name: name.partition("-")[0]):
        if shown >= EPISODES_PER_PAGE:
            break
        trained = list(ids)
        shown += len(trained)
        episodes = {row["id"]: row for row in episodes_where(db, '"group"', number)}
        is_complete = is_complete and episodes.keys() >= set(trained)
        ordered = [episodes[name] for name in dict.fromkeys([*trained, *episodes]) if name in episodes]
        if ordered:
            rows = [episode | {"shaped_reward": shaped_rewards.get(episode["id"])} for episode in ordered]
            groups.append({"group": rows[0]["group"], "task_id": rows[0]["task_id"], "episodes": rows})
    return {
        "step": step,
        "is_last": step == last,
        "is_final": is_complete and batch["metrics"] is not None,
        "version": batch["version"],
        "metrics": batch["metrics"] and orjson.loads(batch["metrics"]),
        "skipped": batch["skipped"],
        "episodes": len(all_ids),
        "start": start,
        "stop": start + shown,
        "groups": groups,
    }


async def episode_page(run: FollowedRun, name: str) -> Row:
    """The trajectory with the id `name`, its fate, and each segment's token counts in place of its tokens."""
    trajectory = await _trajectory(run, name)
    [row] = episodes_where(run.index.db, "id", name)
    segments = [
        {"tokens": len(segment.token_ids), "sampled": len(segment.log_probs)} for segment in trajectory.segments
    ]
    fate = {key: row[key] for key in ("step", "outcome", "tokens")}
    return trajectory.model_dump(mode="json", exclude={"segments"}) | fate | {"segments": segments}


def evaluation_page(run: FollowedRun, version: int, start: int) -> Row:
    """A version's held-out result, and one page of its tasks, each with its episodes' rewards."""
    key, evaluation = _evaluation(run, version)
    keys = episode_keys(run.bus.store, key)
    rows = []
    for number, task_key in list(enumerate(keys))[start : start + ROWS_PER_PAGE]:
        task = read_document(run.bus.store, task_key, TaskEpisodes)
        episodes = [
            {
                "id": f"{version}/{number}/{index}",
                "reward": episode.reward,
                "passed": bool(episode.verdict and episode.verdict.passed),
                "tokens": episode.costs.sampled_tokens,
                "finish_reason": episode.finish_reason,
                "excerpt": episode.completion[:_EXCERPT_CHARACTERS],
            }
            for index, episode in enumerate(task.episodes)
        ]
        rows.append({"task_id": task.task_id, "split": task.split, "episodes": episodes})
    listed = {"rows": rows, "start": start, "page": ROWS_PER_PAGE, "total": len(keys)}
    return listed | {"evaluation": evaluation.model_dump(mode="json")}


def held_out_episode_page(run: FollowedRun, version: int, task_number: int, index: int) -> Row:
    """One episode of an evaluation. Its tokens were not stored."""
    keys = episode_keys(run.bus.store, _evaluation(run, version)[0])[task_number:]
    task = read_document(run.bus.store, keys[0], TaskEpisodes) if keys else None
    if not task or index >= len(task.episodes):
        raise NotInTheLog(f"the evaluation of version {version} has no such episode")
    episode = task.episodes[index]
    label = f"{index} of version {version}" if index else f"of version {version}, greedy"
    fate = {"id": label, "outcome": "held out", "tokens": episode.costs.sampled_tokens, "prompt": task.prompt}
    return episode.model_dump(mode="json") | fate


def _evaluation(run: FollowedRun, version: int) -> tuple[str, Evaluation]:
    if version not in run.evaluations:
        raise NotInTheLog(f"version {version} has no evaluation")
    return run.evaluations[version]


async def token_page(run: FollowedRun, name: str, number: int, start: int) -> dict[str, Any]:
    """One page of the tokens of segment `number` of the episode `name`, from position `start`.

    Each token has its id and text. A sampled one also has its log-prob, keep-set size and weight version.
    """
    trajectory = await _trajectory(run, name)
    if number >= len(trajectory.segments) or start >= len(trajectory.segments[number].token_ids):
        raise NotInTheLog(f"episode {name} has no token {start} in segment {number}")
    segment = trajectory.segments[number]
    stop = start + TOKENS_PER_PAGE
    sampled_before = sum(len(earlier.log_probs) for earlier in trajectory.segments[:number])
    sizes = (await _keep_set_sizes(run, trajectory))[sampled_before:]
    ids = segment.token_ids[start:stop]
    texts = await anyio.to_thread.run_sync(run.vocabulary.texts, ids)
    sampled = _sampled(segment, sizes)
    tokens = [
        {"id": token, "text": text, **sampled.get(position, {})}
        for position, (token, text) in enumerate(zip(ids, texts, strict=True), start)
    ]
    return {"start": start, "total": len(segment.token_ids), "page": TOKENS_PER_PAGE, "tokens": tokens}


def _sampled(segment: Segment, sizes: list[int]) -> dict[int, dict[str, float | None]]:
    """The log-prob, keep-set size and weight version of each sampled token, by its position in the segment.

    `sizes` are the keep-set sizes, starting at this segment's first sampled token.
    """
    positions = [position for position, is_sampled in enumerate(segment.loss_mask) if is_sampled]
    return {
        positions[index]: {
            "log_prob": segment.log_probs[index],
            "keep_set": sizes[index] if index < len(sizes) else None,
            "version": span.version,
        }
        for span in segment.versions
        for index in range(span.start, span.end)
    }


async def _keep_set_sizes(run: FollowedRun, trajectory: Trajectory) -> list[int]:
    """The size of each sampled token's keep-set. Empty if the trajectory has no masks, or they are not indexed yet."""
    masks_id = f"{trajectory.id}.masks"
    row = run.index.db.execute("SELECT offset FROM masks WHERE id = ?", (masks_id,)).fetchone()
    masks = await _read_event(run.bus, "masks", row["offset"], masks_id) if row else None
    return list(masks.keep_sets.sizes.tolist()) if isinstance(masks, Masks) else []


async def _trajectory(run: FollowedRun, name: str) -> Trajectory:
    rows = episodes_where(run.index.db, "id", name)
    if not rows:
        raise NotInTheLog(f"the log has no episode {name}" + ", or it is not indexed yet" * (run.indexed_share < 1))
    trajectory = await _read_event(run.bus, "trajectories", rows[0]["offset"], name)
    assert isinstance(trajectory, Trajectory)
    return trajectory


async def _read_event(bus: Bus, topic: str, offset: int, event_id: str) -> Event:
    async with bus.read(topic, from_end=True, wait_ms=_WAIT_MS) as reader:
        position = Position(topic=topic, partition=0, offset=offset, id=event_id)
        return (await reader.read_at(bus.topic_name(topic), position)).event
