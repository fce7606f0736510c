"""The monitor's index of a run's log, in SQLite. It is a cache: delete it, and it is built again from the log.

It holds what the dashboard searches and plots, so the monitor's memory stays flat and a second start reads only what is
new. Each change is committed together with the position in the log that it came from.
"""

import fcntl
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import orjson

from swe_events.bus import Position
from swe_events.events import (
    BatchChosen,
    DeadLetter,
    Diverged,
    Dropped,
    EngineStatus,
    Event,
    Incident,
    Step,
    TrainerStarted,
    Trajectory,
    VersionPublished,
)
from swe_events.run_state.curves import evaluation_values, step_values
from swe_events.run_state.evaluations import Evaluation

FORMAT_VERSION = 1
MAX_SEARCHED_CHARACTERS = 1 << 18
"""How much of an episode's text is indexed for search."""
_EXCERPT_CHARACTERS = 200
_SCHEMA = Path(__file__).with_name("index.sql")


class Index:
    """Adds events to the database. Topics may interleave in any order, and an event may come twice."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.db = self._connect()
        if not self._is_usable():
            self.clear()

    @contextmanager
    def reader(self) -> Iterator[sqlite3.Connection]:
        """A connection for another thread. It sees what has been committed."""
        with closing(self._connect()) as db:
            yield db

    def clear(self) -> None:
        """Start again with an empty database."""
        self.db.close()
        for stale in self.path.parent.glob(f"{self.path.name}*"):
            stale.unlink()
        self.db = self._connect()
        self.db.executescript(f"{_SCHEMA.read_text()}\nPRAGMA user_version = {FORMAT_VERSION};")

    def fact(self, name: str, default: Any = None) -> Any:
        row = self.db.execute("SELECT value FROM facts WHERE name = ?", (name,)).fetchone()
        return orjson.loads(row["value"]) if row else default

    def position(self, topic: str) -> Position | None:
        """The last record of this topic that has been added."""
        saved = self.fact(f"position/{topic}")
        return Position.model_validate(saved) if saved else None

    def commit(self, *positions: Position) -> None:
        for position in positions:
            self._set_fact(f"position/{position.topic}", position.model_dump())
        self.db.commit()

    def add(self, event: Event, offset: int) -> None:
        match event:
            case Trajectory() if event.purpose == "train":
                self._add_episode(event, offset)
            case Step():
                self._add_step(event)
            case TrainerStarted() if event.epoch > self.fact("epoch", -1):
                self._set_fact("epoch", event.epoch)
                self._set_fact("settings", event.model_dump(mode="json")["settings"])
            case BatchChosen() | Diverged() | Dropped() if event.epoch == self.fact("epoch"):
                self._add_decision(event)
            case VersionPublished():
                self._add_version(event)
            case EngineStatus(version=int(version), pause_s=float(pause_s)) if version:
                self._plot_at_version("pause", version, pause_s, keeps_largest=True)
            case Incident():
                self._add_incident(event, event.service, event.kind, event.detail)
            case DeadLetter():
                self._add_incident(event, event.consumer, "dead letter", f"{event.id}: {event.reason}")

    def add_masks(self, record_id: str, offset: int) -> None:
        self.db.execute("INSERT OR IGNORE INTO masks VALUES (?, ?)", (record_id, offset))

    def add_evaluation(self, evaluation: Evaluation) -> None:
        for curve, value in evaluation_values(evaluation).items():
            self._plot_at_version(curve, evaluation.version, value)

    def _connect(self) -> sqlite3.Connection:
        db = sqlite3.connect(self.path)
        db.row_factory = sqlite3.Row
        with suppress(sqlite3.DatabaseError):  # `_is_usable` finds a file that is no database.
            db.execute("PRAGMA synchronous = NORMAL")
        return db

    def _is_usable(self) -> bool:
        try:
            return bool(self.db.execute("PRAGMA user_version").fetchone()[0] == FORMAT_VERSION)
        except sqlite3.DatabaseError:
            return False

    def _set_fact(self, name: str, value: Any) -> None:
        self.db.execute("REPLACE INTO facts VALUES (?, ?)", (name, orjson.dumps(value)))

    def _add_to_fact(self, name: str, amount: int) -> None:
        self._set_fact(name, self.fact(name, 0) + amount)

    def _add_episode(self, episode: Trajectory, offset: int) -> None:
        verdict = episode.verdict
        sampled = episode.costs.sampled_tokens or sum(len(segment.log_probs) for segment in episode.segments)
        row = (
            *(offset, episode.id, episode.group, episode.task_id, episode.task_set, episode.reward),
            *(bool(verdict and verdict.passed), sampled, episode.costs.turns, episode.finish_reason),
            verdict.rule if verdict else None,
        )
        if self.db.execute(_INSERT_EPISODE, row).rowcount:
            self.db.execute("INSERT INTO excerpts VALUES (?, ?)", (offset, episode.completion[:_EXCERPT_CHARACTERS]))
            self.db.execute("INSERT INTO texts (rowid, text) VALUES (?, ?)", (offset, _text_of(episode)))

    def _settle(self, ids: list[str], outcome: str, step: int | None) -> None:
        """Record what became of these episodes, whether or not their own records have been read yet."""
        rows = [(outcome, step, name) for name in ids]
        self.db.executemany("UPDATE episodes SET outcome = ?, step = ? WHERE id = ? AND outcome = 'waiting'", rows)
        self.db.executemany(_SETTLE_UNREAD, rows)

    def _add_step(self, step: Step) -> None:
        at = step.time.timestamp()
        row = (step.step, at, step.metrics.model_dump_json(), step.skipped)
        if not self.db.execute("INSERT OR IGNORE INTO steps VALUES (?, ?, ?, ?)", row).rowcount:
            return
        self._settle(step.trajectory_ids, "trained", step.step)
        self._add_to_fact("sampled_tokens", step.metrics.sampled_tokens)
        values = step_values(step)
        previous = self.db.execute("SELECT at FROM steps WHERE step = ?", (step.step - 1,)).fetchone()
        if previous and at > previous["at"]:
            values["throughput"] = step.metrics.sampled_tokens / (at - previous["at"])
        self.db.executemany(_PLOT, [(curve, step.step, value) for curve, value in values.items()])

    def _add_decision(self, event: BatchChosen | Diverged | Dropped) -> None:
        if isinstance(event, BatchChosen):
            row = (event.step, event.version, orjson.dumps(event.trajectory_ids), orjson.dumps(event.shaped_rewards))
            self.db.execute("INSERT OR IGNORE INTO batches VALUES (?, ?, ?, ?)", row)
        elif isinstance(event, Diverged):
            unfinished = "DELETE FROM batches WHERE step = ? AND step NOT IN (SELECT step FROM steps)"
            self.db.execute(unfinished, (event.step,))
        else:
            self._settle(event.trajectory_ids, event.reason, None)
            drop = (event.id, event.group, event.reason, event.detail[:1000], len(event.trajectory_ids), event.replace)
            self.db.execute("INSERT OR IGNORE INTO drops VALUES (?, ?, ?, ?, ?, ?)", drop)

    def _add_version(self, published: VersionPublished) -> None:
        row = (published.version, published.step)
        if self.db.execute("INSERT OR IGNORE INTO versions VALUES (?, ?)", row).rowcount:
            self._add_to_fact("delta_bytes", published.delta_bytes or 0)
            self.db.execute(_PLOT_VERSION + " WHERE version = ?", (published.version,))

    def _plot_at_version(self, curve: str, version: int, value: float, keeps_largest: bool = False) -> None:
        """Plot a value at its version's step, now or once that is known."""
        row = (curve, version, value, keeps_largest)
        if self.db.execute(_NOTE_VERSION_VALUE, row).rowcount:
            self.db.execute(_PLOT_VERSION + " WHERE version = ? AND curve = ?", (version, curve))

    def _add_incident(self, event: Event, service: str, kind: str, detail: str) -> None:
        row = (event.id, event.time.timestamp(), service, kind, detail[:2000])
        self.db.execute("INSERT OR IGNORE INTO incidents VALUES (?, ?, ?, ?, ?)", row)


_INSERT_EPISODE = """
INSERT OR IGNORE INTO episodes VALUES (
    ?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11,
    coalesce((SELECT outcome FROM unread WHERE id = ?2), 'waiting'), (SELECT step FROM unread WHERE id = ?2)
)"""
_SETTLE_UNREAD = (
    "INSERT OR IGNORE INTO unread SELECT ?3, ?1, ?2 WHERE NOT EXISTS (SELECT 1 FROM episodes WHERE id = ?3)"
)
_PLOT = "REPLACE INTO points (curve, step, value) VALUES (?, ?, ?)"
_PLOT_VERSION = """
REPLACE INTO points (curve, step, value) SELECT curve, step, value FROM version_values JOIN versions USING (version)"""
_NOTE_VERSION_VALUE = """
INSERT INTO version_values VALUES (?2, ?1, ?3)
ON CONFLICT DO UPDATE SET value = ?3 WHERE CASE WHEN ?4 THEN ?3 > value ELSE ?3 != value END"""


def _text_of(episode: Trajectory) -> str:
    """What a search looks through: the graded text, the grader's words, and every turn."""
    outcome = episode.failure or episode.verdict
    texts = [episode.completion, outcome.detail if outcome else ""]
    for turn in episode.turns:
        texts += [*(message.content for message in turn.inputs), turn.reasoning, turn.content]
        texts += [f"{call.name} {call.arguments}" for call in turn.tool_calls]
    return "\n".join(texts)[:MAX_SEARCHED_CHARACTERS]


@contextmanager
def open_index(folder: Path, run_id: str) -> Iterator[Index]:
    """Open the run's index in `folder`. If another monitor has it, build a private one that lasts for the block."""
    with ExitStack() as stack:
        folder.mkdir(parents=True, exist_ok=True)
        lock = stack.enter_context((folder / f".{run_id}.lock").open("w"))
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="swe-events-index-")))
        index = Index(folder / f"{run_id}.sqlite")
        try:
            yield index
        finally:
            index.db.close()
