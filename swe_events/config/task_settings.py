"""Config keys for tasks, their sandbox and evaluation.

A workspace is the sandboxed copy of a repository in which an agent works. A mutant is a task's reference solution with
one small change, which good tests should fail. `run` and `tasks check` are `swe-events` commands.
"""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from swe_events.config.section import Function, Name, Section


def _absolute(path: Path) -> Path:
    if not path.expanduser().is_absolute():
        raise ValueError("write it as an absolute path")
    return path.expanduser()


AbsolutePath = Annotated[Path, AfterValidator(_absolute)]
Proportion = Annotated[float, Field(ge=0, le=1)]


class TaskSetConfig(Section):
    """One entry of `tasks.sets`. A key that is unset has the value that it has in `[tasks]`."""

    name: Name
    weight: float = Field(1, gt=0)
    """Its share of the groups, against the others' weights."""
    file: Path | None = None
    builtin: Literal["functions", "repositories"] | None = None
    held_out_share: float | None = Field(None, ge=0, lt=1)
    reward: Function | None = None
    reward_weights: dict[Name, float] | None = None
    reward_with_tests: bool | None = None
    pass_part: Name | None = None
    agent: dict[str, Any] = Field({})
    """The keys of `[agent]` that differ for this set."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.file is None) == (self.builtin is None):
            raise ValueError(f"give the set {self.name} either a file or a builtin")
        return self


class TasksConfig(Section):
    """`[tasks]`: the task sets, their rewards, and the checks of `tasks check`."""

    file: Path | None = None
    """A file of tasks, a folder of Harbor tasks or a Hugging Face data set. A list makes `sets`. If unset, built in."""
    sets: list[TaskSetConfig] = Field([], max_length=100)
    """Several task sets in place of `file`, each with a `name` and a `weight`. docs/tasks.md lists a set's keys."""
    builtin: Literal["functions", "repositories"] = "functions"
    """Which built-in set: one-line functions to complete, or small repositories with a bug to fix."""
    held_out_share: float = Field(0.1, ge=0, lt=1)
    """The share of a file's tasks kept for evaluation, if none of them names its `split`."""
    reward: Function | None = None
    """Your reward as `module:function`, called as `function(task, completion)`. If unset, passing the tests earns 1."""
    reward_weights: dict[Name, float] = Field({})
    """If your reward returns named parts, the weight of each. A part that is not listed has the weight 1."""
    reward_with_tests: bool = False
    """Run the task's tests too, and add their verdict to your reward as the part `tests`."""
    pass_part: Name | None = None
    """The part of the reward that must reach 1 for an episode to pass. If unset, the tests, or else the sum."""
    import_path: Path | None = None
    """A folder to import your own functions from, besides the working directory. If unset, the config's folder."""
    reward_timeout_s: float = Field(300, gt=0)
    """An episode is dropped if your reward function takes longer than this."""
    rules: Path | None = None
    """A TOML file of rules against cheating, which adds to the built-in ones."""
    order: Literal["shuffled", "by_signal"] = "shuffled"
    """`by_signal` samples a task in proportion to the spread of its recent groups' rewards, in place of cooldowns."""
    rest_after: int = Field(2, ge=0)
    """Skip a task for a cooldown after this many groups in a row whose rewards were all equal. 0 disables cooldowns."""
    rest_laps: int = Field(2, ge=1)
    """A first cooldown's length, in passes over the training tasks. It doubles on each repeat, at most three times."""
    check_references: int = Field(8, ge=0, le=1000)
    """`run` refuses to start if this many reference solutions are tried and none passes. 0 skips that check."""
    check_tries: int = Field(3, ge=1, le=100)
    """How many times `tasks check` runs a reference solution, which must pass every time."""
    check_mutants: int = Field(8, ge=0, le=1000)
    """The most mutants of a reference solution that `tasks check` tries."""
    max_surviving_mutants: float = Field(0.5, ge=0, le=1)
    """A task is rejected if a larger share of its mutants passes the tests. Allow some: a mutant can be correct."""
    difficulty_samples: int = Field(16, ge=1, le=1024)
    """Episodes that `tasks check --difficulty` samples for each task."""
    pass_rate_band: tuple[Proportion, Proportion] = (0.01, 0.5)
    """`tasks check --difficulty` keeps the tasks whose pass rate lies in this range, ends included."""

    def of_set(self, name: str | None) -> Self:
        """These settings with those of the named set in their place. Unchanged if no set has that name."""
        for task_set in self.sets:
            if task_set.name == name:
                own = {key: value for key, value in task_set if value is not None and key in TasksConfig.model_fields}
                return self.model_copy(update={"file": None} | own)
        return self

    def each_set(self) -> list[Self]:
        return [self.of_set(name) for name in self.set_names]

    @property
    def set_names(self) -> list[str | None]:
        """The name of each set. Without `sets` there is one set, whose name is None."""
        return [task_set.name for task_set in self.sets] or [None]

    @property
    def runs_tests(self) -> bool:
        return not self.reward or self.reward_with_tests

    @model_validator(mode="after")
    def _sets_are_distinct(self) -> Self:
        if len(set(self.set_names)) < len(self.sets):
            raise ValueError(f"two sets are called {max(self.set_names, key=self.set_names.count)}; rename one")
        if self.sets and self.file:
            raise ValueError("with tasks.sets, give file in each of those, and not as tasks.file")
        return self

    @field_validator("pass_rate_band")
    @classmethod
    def _is_in_order(cls, band: tuple[float, float]) -> tuple[float, float]:
        if band[0] > band[1]:
            raise ValueError("write the lower end first")
        return band


class SandboxConfig(Section):
    """`[sandbox]`: isolation and resource limits for model-written code."""

    backend: Literal["auto", "landlock", "bubblewrap"] = "auto"
    """How code outside a workspace is isolated. `auto` is Landlock if it passes a self-test, and else bubblewrap."""
    cpu_s: int = Field(2, ge=1, le=3600)
    """CPU time for running one completion and its tests. Wall time is capped at five times this."""
    memory_mb: int = Field(512, ge=64)
    """Address space for running one completion and its tests."""
    runtime: str = "auto"
    """`bubblewrap`, `container` or `kubernetes`. `auto` is `container` for a task with an image, else `bubblewrap`."""
    containers: Literal["auto", "podman", "docker"] = "auto"
    """The container engine for tasks that name an image. `auto` takes Podman if it is installed, and else Docker."""
    image_disk_gb: float = Field(100, gt=0)
    """Disk for the images that workers pull or build on one machine. Beyond it, the least recently used are removed."""
    kubectl: list[str] = Field(["kubectl"], min_length=1)
    """For the `kubernetes` runtime: how to run kubectl, with any `--namespace` or `--context`."""
    tools: list[AbsolutePath] = Field([])
    """Folders, such as a virtual environment, that a workspace without an image can read. Each `bin` is on PATH."""
    workspace_memory_mb: int = Field(4096, ge=64)
    """Memory for all the processes of a workspace, shared memory included."""
    workspace_disk_mb: int = Field(4096, ge=1)
    """Disk space for all that a workspace writes, unless its task names another amount."""
    workspace_processes: int = Field(512, ge=8)
    """The most processes and threads that a workspace may have."""
    max_workspaces: int | None = Field(None, ge=1)
    """Workspaces that a worker has open at once. If unset, its free disk space divided by `workspace_disk_mb`."""
    max_commands: int | None = Field(None, ge=1)
    """Commands and agent programs a worker runs at once. If unset, 3/4 of memory divided by `workspace_memory_mb`."""
    output_bytes: int = Field(16_000, ge=64)
    """How much of a command's output an agent is shown. The middle of longer output is left out."""
    grading_network: bool = False
    """Let a task's tests use this machine's network, if the task asks for that. Those tests run the agent's code."""
    agent_network: bool = False
    """Let an agent use this machine's network, if its task asks for that, as most of Harbor's do."""
    container_network: str = "host"
    """The engine's network for a container that may use one. `host` includes this machine's loopback; `bridge` not."""
    pass_env: list[str] = Field([])
    """The worker's environment variables that a task may ask for, as `${NAME}`."""


class EvalConfig(Section):
    """`[eval]`: evaluation on the held-out tasks."""

    samples: int = Field(4, ge=0, le=1024)
    """Episodes sampled for each held-out task, beside one greedy episode. 0 makes `run` skip evaluation."""
    every: int | None = Field(None, ge=1)
    """Steps between extra evaluations by `run`. They use the run's engines, and training waits meanwhile."""
