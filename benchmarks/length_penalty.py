"""Cost and pass rate on easy and hard multi-turn tasks, with no length penalty, a constant one and the alternating one.

A small model must name a hidden digit. In each turn it asks for a reading ("?") or answers ("#3"). An easy task's
readings are exact, so one is enough. A hard task's are often wrong, so every further turn buys accuracy.
"""

import argparse
import json
import random
import statistics
from dataclasses import dataclass
from pathlib import Path

from benchmarks.arms import run_arms
from benchmarks.plain_loop import DirectFleet, PlainLoop, open_plain_loop
from benchmarks.small_model import pretrained
from swe_events.config import load_config
from swe_events.engines.generation import Generation
from swe_events.events import Costs, Sampling, Segment, Verdict
from swe_events.events.task import Task
from swe_events.files import write_text
from swe_events.rollout.agents.agent import EpisodeAgent, Rollout
from swe_events.rollout.grading.score import Score

DIGITS, MAX_READINGS = "01234", 7
ANOTHER_READING = {"easy": 0.75, "hard": 0.9}
"""The chance that the writer of the pretraining corpus goes on. Like real models, it thinks longer on hard tasks."""
NOISE = {"easy": 0.0, "hard": 0.5}
"""The chance that a reading is a random digit."""
NAMES, HELD_OUT_NAMES, TEST_EPISODES = "abcdefghijklmnop", "qrst", {"easy": 64, "hard": 1024}
SETTINGS = [
    *("steps=125", "trainer.batch_groups=4", "trainer.learning_rate=1e-4", "trainer.max_staleness=0"),
    *("sampling.group_size=16", "sampling.max_new_tokens=3", "sampling.top_p=1"),
    *("length_penalty.token_cost=0", "length_penalty.turn_cost=1"),
]
TUNINGS = ("weight=0.15", "weight=0.3", "weight=0.5", "min_pass_rate=0.95")
ARMS = {"none": []} | {
    f"{mode} {tuning}": [f"length_penalty.mode={mode}", f"length_penalty.{tuning}"]
    for tuning in TUNINGS
    for mode in ("alternating", "constant")
}


def prompt_of(kind: str, name: str) -> str:
    return f"{kind[0].upper()}{name}:"


def reading(rng: random.Random, kind: str, hidden: str) -> str:
    return rng.choice(DIGITS) if rng.random() < NOISE[kind] else hidden


def example(rng: random.Random) -> tuple[str, str]:
    """A transcript by a writer who takes any number of readings, and names the commonest."""
    kind, hidden = rng.choice(list(NOISE)), rng.choice(DIGITS)
    readings = [reading(rng, kind, hidden)]
    while len(readings) < MAX_READINGS and rng.random() < ANOTHER_READING[kind]:
        readings.append(reading(rng, kind, hidden))
    transcript = "".join(f"?{digit}" for digit in readings) + f"#{max(readings, key=readings.count)}\n"
    return prompt_of(kind, rng.choice(NAMES + HELD_OUT_NAMES)), transcript


@dataclass(frozen=True)
class ReadingAgent(EpisodeAgent):
    """Answers each "?" with a reading. The hidden digit and the readings depend only on the episode's seed."""

    engine_pool: DirectFleet

    async def episode(self, task: Task, sampling: Sampling, version: int, journal: None = None) -> Rollout:
        tokenizer, rng = self.engine_pool.tokenizer, random.Random(sampling.seed)
        hidden, tokens, turns = rng.choice(DIGITS), tokenizer.prompt_ids(task), []
        mask = [0] * len(tokens)
        while True:
            [turn] = await self.engine_pool.generate(tokens, [sampling], ["?", "\n"], version)
            turns.append(turn)
            tokens, mask = tokens + turn.token_ids, mask + [1] * len(turn.token_ids)
            reply = tokenizer.decode(turn.token_ids)
            if reply != "?" or len(turns) > MAX_READINGS:
                break
            tokens, mask = tokens + tokenizer.encode(reading(rng, task.kind, hidden)), [*mask, 0]
        sampled = Generation.joined(turns)
        segment = Segment(token_ids=tokens, loss_mask=mask, log_probs=sampled.log_probs, versions=sampled.versions)
        score = Score.of(Verdict(passed=reply == f"#{hidden}\n"))
        costs = Costs(sampled_tokens=len(sampled.token_ids), turns=len(turns))
        return Rollout(sampling, score, costs, reply, "stop", sampled, [segment])


def tasks_of(kind: str, names: str) -> list[Task]:
    prompts = [prompt_of(kind, name) for name in names]
    return [Task(id=prompt, prompt=prompt, format="completion", split="train", kind=kind) for prompt in prompts]


async def measure(loop: PlainLoop) -> dict[str, float]:
    """The pass rate and the turns on held-out tasks of each kind. Every arm meets the same digits and readings."""
    figures = {}
    for kind, count in TEST_EPISODES.items():
        episodes = []
        for task in tasks_of(kind, HELD_OUT_NAMES):
            base = Sampling(temperature=1, top_p=1, top_k=1024, max_new_tokens=3, seed=0)
            samplings = [base.derived(f"{task.id}/{number}") for number in range(count)]
            for start in range(0, count, 256):
                episodes += await loop.agent.rollout(task, samplings[start : start + 256], loop.step)
        figures[f"{kind} pass rate"] = statistics.fmean(episode.score.passed for episode in episodes)
        figures[f"{kind} turns"] = statistics.fmean(episode.costs.turns for episode in episodes)
    return figures


async def train(overrides: list[str]) -> dict[str, float]:
    config = load_config(None, overrides)
    async with open_plain_loop(config) as loop:
        loop.agent = ReadingAgent(loop.engine_pool)
        while loop.step < config.steps:
            await loop.advance()
        return await measure(loop)


def unused_reward(task: dict, completion: str) -> float:
    """Lets tasks without tests load. `ReadingAgent` scores its own episodes."""
    raise NotImplementedError


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("runs/length-penalty"), help="holds the model and results")
    parser.add_argument("--arm", action="append", choices=ARMS, help="by default, all")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    given = parser.parse_args()
    model = pretrained(given.folder / "model", example, vocabulary=257, noise=0)
    tasks = [task for kind in NOISE for task in tasks_of(kind, NAMES)]
    write_text(given.folder / "tasks.jsonl", "".join(json.dumps(task.model_dump()) + "\n" for task in tasks))
    inputs = [f"model.name={model}", f"tasks.file={given.folder / 'tasks.jsonl'}"]
    common = [*SETTINGS, *inputs, "tasks.reward=benchmarks.length_penalty:unused_reward"]
    labels = given.arm or list(ARMS)
    arms = [[*common, *ARMS[label], *given.set, f"seed={seed}"] for label in labels for seed in given.seeds]
    results = iter(run_arms(train, arms, given.folder))
    print("| Penalty | Hard: pass rate, by seed | Mean | Turns | Easy: pass rate | Turns | Turns, all tasks |")
    for label in labels:
        runs = [next(results) for _ in given.seeds]
        mean = {name: statistics.fmean(run[name] for run in runs) for name in runs[0] if name != "overrides"}
        by_seed = ", ".join(f"{100 * run['hard pass rate']:.1f}" for run in runs)
        print(
            f"| {label} | {by_seed} | {mean['hard pass rate']:.1%} | {mean['hard turns']:.2f} "
            f"| {mean['easy pass rate']:.1%} | {mean['easy turns']:.2f} "
            f"| {(mean['hard turns'] + mean['easy turns']) / 2:.2f} |"
        )


if __name__ == "__main__":
    main()
