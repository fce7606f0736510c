"""`Config` and most of its sections. The keys' docstrings become docs/configuration.md, so each stays on one line.

`run` is the `swe-events run` command, which starts all the services. The local engine is the built-in inference
server. A group is the episodes sampled for one task, and a version is one published set of weights.
"""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, ValidationError, model_validator

from swe_events.config.agent_settings import AgentConfig, Harness, ProxyConfig
from swe_events.config.make_settings import MakeConfig, SftConfig
from swe_events.config.monitor_settings import MonitorConfig
from swe_events.config.section import (
    Device,
    DiscoveryUrl,
    Function,
    Identifier,
    LossName,
    Lowered,
    Name,
    Section,
    Servers,
    Slot,
    Url,
)
from swe_events.config.task_settings import EvalConfig, SandboxConfig, TasksConfig
from swe_events.errors import first_problem

DEFAULT_ENGINE_PORT = 30000


class ModelConfig(Section):
    """`[model]`: the model to train, its precision and its device."""

    name: str = Field("HuggingFaceTB/SmolLM2-135M-Instruct", min_length=1)
    """A model on the Hugging Face hub, or a folder that holds one."""
    dtype: Literal["bfloat16", "float16", "float32"] = "bfloat16"
    """The precision of published weights. The trainer's forward pass sees the same rounded values."""
    compute_dtype: Literal["float32", "bfloat16", "auto"] | None = None
    """The precision of matrix products. `auto` takes bf16 if it is faster. If unset, `auto` on CUDA, else fp32."""
    quantization: Literal["fp8", "nvfp4"] | None = None
    """Publish the layers' matrices in this format. Other tensors stay in `dtype`."""
    device: Device = "auto"
    """Where the trainer and the local engine compute. `auto` takes a CUDA GPU if there is one."""
    trust_remote_code: bool = False
    """Run the Python files that come with the model, if `transformers` lacks its model or tokenizer. No sandbox."""

    @model_validator(mode="after")
    def _products_see_exact_weights(self) -> Self:
        if self.compute_dtype == "bfloat16" and self.dtype != "bfloat16":
            raise ValueError("compute_dtype = bfloat16 would round the weights again; set dtype = bfloat16")
        return self


class KafkaConfig(Section):
    """`[kafka]`: the brokers that hold the run's event log, and how to connect to them."""

    bootstrap_servers: Servers | None = None
    """`host:port` of your brokers. If unset, `run` starts a broker in the run's folder."""
    task_partitions: int = Field(16, ge=1, le=10_000)
    """The partitions that the `tasks` topic starts with. The feeder adds one for each worker beyond that number."""
    replication_factor: int | None = Field(None, ge=1)
    """Replicas of each topic. If unset, 3, or the number of brokers if that is smaller."""
    timeout_s: float = Field(120, gt=0)
    """How long a service waits for an unreachable broker."""
    max_poll_interval_s: float = Field(300, ge=1)
    """A worker that does not poll for this long loses its tasks. Workers poll while they work."""
    session_timeout_s: float = Field(10, ge=3)
    """A worker that sends no heartbeat for this long loses its tasks. Most brokers refuse a value below 6."""
    max_tries: int = Field(3, ge=2)
    """A task is dead-lettered once this many workers have died while running it. On the last try it runs alone."""
    security_protocol: Annotated[Literal["plaintext", "ssl", "sasl_plaintext", "sasl_ssl"], Lowered] = "plaintext"
    """Whether your brokers require TLS (`ssl`), a SASL login, or both."""
    ca_file: Path | None = None
    """The CA certificates, in PEM, that verify the brokers. If unset, the system's."""
    cert_file: Path | None = None
    """The client certificate, in PEM, for brokers that require mutual TLS."""
    key_file: Path | None = None
    """The client certificate's private key. Not needed if `cert_file` includes the key."""
    sasl_mechanism: Annotated[Literal["plain", "scram-sha-256", "scram-sha-512"], Lowered] = "plain"
    """The SASL mechanism to log in with."""
    sasl_username: str | None = None
    """The SASL user name."""
    sasl_password_file: Path | None = None
    """A file that holds the SASL password. If unset, it is read from `SWE_EVENTS_KAFKA_PASSWORD`."""
    maven_mirror: str | None = None
    """Where `run` gets Kafka's jars. If unset, the mirror in `~/.m2/settings.xml`, or Maven Central."""

    @model_validator(mode="after")
    def _security_is_consistent(self) -> Self:
        if self.security_protocol.startswith("sasl") != bool(self.sasl_username):
            raise ValueError("sasl_username and a security_protocol of sasl_ssl or sasl_plaintext need each other")
        if (self.ca_file or self.cert_file) and not self.security_protocol.endswith("ssl"):
            raise ValueError("certificates would go unused; set security_protocol to ssl or sasl_ssl")
        return self


class StoreConfig(Section):
    """`[store]`: the object store."""

    url: str = Field("store", min_length=1)
    """A folder, or `s3://bucket/prefix`. It holds weights, checkpoints and large payloads."""
    endpoint_url: Url | None = None
    """The address of an S3 server other than AWS. Credentials come from boto3's usual sources, never from here."""
    region: str | None = None
    """The bucket's region. If unset, boto3's default."""
    timeout_s: float = Field(600, ge=0)
    """How long a service retries a store that is unavailable or full, and how long `run` waits for disk space."""
    replay_horizon_steps: int | None = Field(None, ge=0)
    """Delete weights and checkpoints not needed to re-run this many recent steps. If unset, all weights are kept."""


class SamplingConfig(Section):
    """`[sampling]`: how episodes are sampled."""

    group_size: int = Field(8, ge=1, le=1024)
    """Episodes sampled for each task."""
    temperature: float = Field(1.0, ge=0.01)
    """Logits are divided by this, in the engine and in the trainer."""
    top_p: float = Field(0.95, gt=0, le=1)
    """Nucleus sampling: sample among the likeliest tokens that together hold this much probability."""
    top_k: int = Field(1024, ge=1, le=4096)
    """Sample among at most this many tokens. Always on, as SGLang needs top-k to report the kept tokens (keep-sets)."""
    max_new_tokens: int = Field(256, ge=1)
    """The longest completion. A task may set a lower limit."""


class TrainerConfig(Section):
    """`[trainer]`: batches, the optimiser, the loss, parallelism, staleness and checkpoints."""

    batch_groups: int = Field(8, ge=1)
    """Groups in one step."""
    refill_batches: int = Field(0, ge=0, le=1000)
    """DAPO's dynamic sampling: drop and replace groups whose rewards are all equal, up to this many batches a step."""
    learning_rate: float = Field(2e-5, ge=0)
    """The peak learning rate."""
    optimizer: Literal["adamw", "muon"] = "adamw"
    """`muon` uses Muon for the layers' matrices, one expert at a time, and AdamW for the rest, at one learning rate."""
    offload_optimizer: bool = False
    """Keep the master weights and the optimiser in the host's memory. That halves a GPU's 16 bytes a parameter."""
    lora_rank: int = Field(0, ge=0, le=1024)
    """Freeze the model, and train LoRA adapters of this rank on its layers' matrices. 0 trains all weights."""
    lora_rate_factor: float = Field(10, gt=0)
    """Adapters learn at this multiple of `learning_rate`, so that one rate suits both kinds of training."""
    warmup_steps: int = Field(3, ge=0)
    """Steps over which the learning rate rises linearly."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls between the warm-up and the last step."""
    final_rate_share: float = Field(0.1, ge=0, le=1)
    """The share of `learning_rate` at which a falling schedule ends."""
    kl_weight: float = Field(0, ge=0)
    """The weight of a KL penalty towards the pretrained model. Above 0, the trainer holds that model too."""
    replay_routing: bool = True
    """Routing replay: the trainer sends each token to the MoE experts that the engine chose. Turn off for ablations."""
    replay_keep_sets: bool = True
    """Normalise log-probs over the tokens that top-p and top-k kept, as the engine did. Turn off for ablations."""
    quantization_aware: bool = True
    """With `model.quantization`, the forward pass uses the quantised weights (QAT). Turn off for ablations."""
    weight_decay: float = Field(0, ge=0)
    """Decoupled weight decay."""
    max_grad_norm: float = Field(1, gt=0)
    """Gradients are clipped to this norm."""
    on_divergence: Literal["stop", "skip_batch", "lower_rate"] = "stop"
    """If a step breaks the weights: stop, or take it again, without its batch or at a quarter of the rate."""
    objective: Annotated[Literal["cispo", "grpo", "dr_grpo", "dapo", "gspo", "scalerl"], Identifier] = "cispo"
    """A published objective. It sets the loss and the next four keys."""
    advantage_scale: Literal["none", "group", "batch"] | None = None
    """Divide advantages by their standard deviation in the group, in the batch, or not. If unset, the objective's."""
    loss_mean: Literal["token", "episode", "prompt", "constant"] | None = None
    """What counts equally in the loss. `constant` divides by `sampling.max_new_tokens`. If unset, the objective's."""
    clip_low: float | None = Field(None, ge=0, le=1)
    """PPO's and GSPO's ratio is clipped this far below 1. If unset, the objective's."""
    clip_high: float | None = Field(None, ge=0)
    """PPO's and GSPO's ratio is clipped this far above 1. If unset, the objective's."""
    importance: Literal["truncate", "mask", "off"] = "truncate"
    """CISPO's off-policy correction: `truncate` ratios at `max_ratio` (TIS), `mask` those out of range, or `off`."""
    importance_level: Literal["token", "sequence_mean", "sequence"] = "token"
    """CISPO's ratio: the token's own, the geometric mean over its sequence, or the product, which suits short ones."""
    min_ratio: float = Field(0.5, ge=0, le=1)
    """The lowest importance ratio that `mask` keeps."""
    max_ratio: float = Field(2, ge=1)
    """The importance ratio at which `truncate` caps, and the highest that `mask` keeps."""
    advantage: Function | None = None
    """Your `module:function` from a group's rewards to advantages. If unset, reward minus group mean (Dr. GRPO)."""
    loss: LossName | None = None
    """`cispo`, `ppo`, `gspo`, or a `module:function` of your own. If unset, the objective's."""
    micro_batch_tokens: int = Field(1024, ge=1)
    """Tokens in one forward pass, counting shared prefixes once. A longer context takes several passes."""
    activation_checkpointing: bool | None = None
    """Recompute each layer in the backward pass, to save the memory of its activations. If unset, only on CUDA."""
    mixed_precision: bool | None = None
    """Hold gathered weights and activations in `model.dtype`. If unset, only where CUDA computes in bf16."""
    replicas: int = Field(1, ge=1)
    """Under `torchrun`, the number of data-parallel replicas. Each is sharded over its share of the ranks."""
    ranks_per_replica: int | None = Field(None, ge=1)
    """Instead of `replicas`, for an elastic `torchrun`: the ranks in each replica. More ranks make more replicas."""
    context_parallel: int = Field(1, ge=1)
    """Under `torchrun`, the ranks that share each context (Ulysses). It must divide all ranks, and the heads."""
    expert_parallel: int = Field(1, ge=1)
    """Under `torchrun`, the ranks that each layer's experts are divided among. It must divide them, and a replica."""
    max_staleness: int = Field(2, ge=0)
    """The most steps by which the weights that sampled a token may lag the trainer's weights. 0 is synchronous RL."""
    open_groups: int | None = Field(None, ge=1)
    """Groups in progress at once, which are trained as they finish. If unset, as many as `max_staleness` allows."""
    stale_tokens: Literal["mask", "weight"] | None = None
    """What becomes of an episode's tokens past `max_staleness`. If unset, `weight` with `open_groups`, else `mask`."""
    straggler_wait_s: float = Field(300, ge=0)
    """How long a step waits for a slow group that is about to go stale, before it takes a later group instead."""
    incomplete_timeout_s: float = Field(120, gt=0)
    """A group is dropped and replaced if part of it arrived this long ago and the rest has not."""
    group_timeout_s: float = Field(3600, gt=0)
    """A group is dropped and replaced if the trainer has waited this long for it, and no episode took a turn."""
    buffer_batches: int = Field(4, ge=1)
    """How many batches' worth of the oldest groups the trainer keeps in memory. Later groups wait in the log."""
    checkpoint_share: float = Field(0.05, ge=0, le=1)
    """The share of its time that the trainer may spend on local checkpoints. 1 saves at every step, 0 never."""
    local_dir: Path | None = None
    """The folder for local checkpoints. If unset, the run's `checkpoints/` under `run`, else the user's cache."""
    checkpoint_every_s: float = Field(600, ge=0)
    """Time between checkpoints to the store. After a crash, the steps since the last checkpoint are trained again."""
    stop_grace_s: float = Field(18, ge=0)
    """When `run` stops, the trainer's time to finish its step and save. Past it, the next start repeats those steps."""
    keep_checkpoints: int = Field(1, ge=1)
    """How many of the newest checkpoints stay in the store, besides those `store.replay_horizon_steps` keeps."""
    threads: int | None = Field(None, ge=1)
    """CPU threads. If unset, all cores; `run` splits them between trainer and engine."""


class LengthPenaltyConfig(Section):
    """`[length_penalty]`: lower rewards for successes that cost more than their task's budget."""

    mode: Literal["off", "constant", "alternating"] = "off"
    """Whether a success that is over its task's budget is penalised never, always, or in every other phase."""
    phase_steps: int = Field(5, ge=1)
    """Steps in each phase of `alternating`. The first phase has no penalty."""
    weight: float = Field(0.5, ge=0, lt=1)
    """At twice the budget or more, a success loses this share of the gap between its reward and the best failure's."""
    token_cost: float = Field(1, ge=0)
    """The cost of a sampled token."""
    turn_cost: float = Field(0, ge=0)
    """The cost of a turn."""
    tool_second_cost: float = Field(0, ge=0)
    """The cost of a second spent in tools."""
    quantile: float = Field(0.25, ge=0, le=1)
    """A task's budget is this quantile of the costs of its recent successes."""
    min_pass_rate: float = Field(0.5, ge=0, le=1)
    """A task that is solved less often than this has no budget."""
    memory_groups: int = Field(4, ge=1)
    """How many of a task's latest groups count as recent, the present one included."""


class WeightsConfig(Section):
    """`[weights]`: how often and in what form the trainer publishes weight versions."""

    publish_every: int = Field(1, ge=1)
    """Steps between versions. At most `trainer.max_staleness` + 1."""
    codec: Literal["steps", "xor-zstd"] = "steps"
    """How weight deltas are encoded. A `steps` delta is about a third of the size of an `xor-zstd` delta."""
    snapshot_every: int = Field(100, ge=1)
    """Every this many versions the full weights are stored too, so that a new engine need not apply every delta."""


class EngineConfig(Section):
    """`[engine]`: the inference engines that rollouts sample from, and the built-in local engine."""

    urls: list[DiscoveryUrl] = Field([], max_length=10_000)
    """Engines that you start. `dns+http://name:port` means all addresses of a name. If empty, the local engine."""
    dynamo_frontend: Url | None = None
    """Sample through this Dynamo frontend. `urls` must then list the system ports of Dynamo's workers."""
    host: str = "127.0.0.1"
    """The address the local engine binds."""
    port: int | None = Field(None, ge=1, le=65535)
    """The local engine's port. If unset, 30000, except that `run` picks a free one."""
    timeout_s: float = Field(600, gt=0)
    """How long one request may take, and how long services wait for an engine before they exit."""
    probe_timeout_s: float = Field(10, gt=0)
    """If an engine does not answer a probe within this time, its requests move to the other engines."""
    max_pause_s: float = Field(60, gt=0)
    """If an engine stays paused this long, its requests move to the others. Keep it above a weight update's time."""
    slice_tokens: int = Field(512, ge=1)
    """Request a completion this many tokens at a time, so that it loses no more than that if an engine crashes."""
    max_running_requests: int = Field(256, ge=1)
    """Requests that the local engine decodes at once."""
    max_total_tokens: int = Field(32_768, ge=1)
    """KV cache slots that the local engine may fill. Slots that no request needs hold the prefix cache."""
    spare_weights: bool = False
    """The local engine applies updates to a second copy of the weights, and pauses only to swap the copies."""
    threads: int | None = Field(None, ge=1)
    """CPU threads. If unset, all cores; `run` splits them between trainer and engine."""
    borrowed_threads: int | None = Field(None, ge=0)
    """Extra threads while the trainer is idle. If this and `threads` are unset, `run` lends the trainer's cores."""

    @model_validator(mode="after")
    def _dynamo_has_workers(self) -> Self:
        if self.dynamo_frontend and not self.urls:
            raise ValueError("with dynamo_frontend, list the workers' system ports in engine.urls")
        return self

    @property
    def addresses(self) -> list[str]:
        """`urls`, or else the local engine's address."""
        host = "127.0.0.1" if self.host == "0.0.0.0" else self.host
        return self.urls or [f"http://{host}:{self.port or DEFAULT_ENGINE_PORT}"]


class DevicesConfig(Section):
    """`[devices]`: which GPUs `run` gives to the engines and to the trainer."""

    engines: list[Annotated[list[Slot], Field(min_length=1)]] = Field([])
    """`run` starts a tensor-parallel SGLang server on each list of GPU numbers. If empty, the local engine is used."""
    trainer: list[Slot] = Field([])
    """`run` starts a trainer rank on each GPU listed, under `torchrun`. It may be an engine's too, or `"cpu"`."""
    check_memory: bool = True
    """Refuse to start if a device has less memory than the run is estimated to need."""

    @model_validator(mode="after")
    def _each_gpu_has_one_rank_of_a_kind(self) -> Self:
        roles = [*self.engines, self.trainer]
        for slots in ([slot for engine in self.engines for slot in engine], self.trainer):
            gpus = [slot for slot in slots if slot != "cpu"]
            if len(set(gpus)) < len(gpus):
                raise ValueError(f"GPU {max(gpus, key=gpus.count)} is listed twice; it can have one rank of each kind")
        if any("cpu" in role and len(set(role)) > 1 for role in roles):
            raise ValueError("a list mixes GPUs with the CPU; use one kind")
        return self


class SGLangConfig(Section):
    """`[sglang]`: how `run` starts SGLang servers."""

    python: str | None = None
    """The Python interpreter that `run` starts SGLang with. If unset, the interpreter of `run` itself."""
    args: list[str] = Field([])
    """More arguments for each server, such as `["--mem-fraction-static", "0.8"]`."""


class RolloutConfig(Section):
    """`[rollout]`: the rollout workers."""

    concurrent_groups: int = Field(32, ge=1)
    """Groups that one worker samples at once."""
    split_groups: bool = False
    """Assign each episode by itself, so that a group's episodes may run on different workers."""
    kv_cache_tokens: int | None = Field(None, ge=1)
    """This worker's share of the engines' KV cache. An episode of many turns starts only if it is likely to fit."""
    drain_s: float = Field(600, ge=0)
    """After SIGTERM, how long a worker may go on with the groups it has begun. Other workers continue the rest."""


class ControllerConfig(Section):
    """`[controller]`: the weight controller, which keeps one cluster's engines on the newest version."""

    cluster: Name = "local"
    """This cluster's name in `status` events."""
    poll_s: float = Field(2, gt=0)
    """How often the store and the engines are checked when no event arrives."""
    nodes: list[DiscoveryUrl] = Field([], max_length=10_000)
    """Addresses (`dns+` allowed) of the cluster's `node` services. If empty, the controller acts as the only node."""
    node_timeout_s: float = Field(20, gt=0)
    """A node that does not answer for this long is skipped. It is updated to the newest version once it is back."""
    audit_every: int = Field(25, ge=1)
    """Every this many versions, and after each full load, check an engine's weights against the published checksums."""
    audit_skip: list[str] = Field([])
    """Patterns, such as `*.experts.w13_weight`, of parameters that audits skip, as the engine changes their layout."""
    sglang_plugin: bool = False
    """Write only the changed elements into SGLang, through our plugin, instead of reloading all weights from disk."""

    @model_validator(mode="after")
    def _plugin_writes_only_what_is_audited(self) -> Self:
        if self.sglang_plugin and self.audit_skip:
            raise ValueError("sglang_plugin cannot place the parameters in audit_skip; unset one of the two")
        return self


class NodeConfig(Section):
    """`[node]`: the service that delivers weights to the engines of one machine."""

    host: str = "127.0.0.1"
    """The address a `node` service binds. Its controller and the other nodes must reach it."""
    port: int = Field(30100, ge=1, le=65535)
    """A `node` service's port."""
    staging_dir: Path | None = None
    """Holds this machine's copy of the weights. Engines must be able to read it. If unset, the system's temp folder."""
    machines: list[Url] = Field([], max_length=256)
    """If an engine spans machines, the `node` service of each, in the order of SGLang's `--node-rank`."""
    machine: int = Field(0, ge=0)
    """This node's place in `machines`. The first drives the engine, and the others ignore `engine.urls`."""
    own_experts_only: bool = False
    """Fetch and hold only this machine's share of the experts. The engine must be expert-parallel over `machines`."""

    @model_validator(mode="after")
    def _is_one_of_the_machines(self) -> Self:
        if (self.machine or self.own_experts_only) and self.machine >= len(self.machines):
            raise ValueError("machine and own_experts_only need this node's place in node.machines; list them all")
        return self


class HealthConfig(Section):
    """`[health]`: liveness and readiness probes."""

    host: str = "127.0.0.1"
    """The address on which a service answers probes."""
    port: int | None = Field(None, ge=1, le=65535)
    """The port for `/livez` and `/readyz`. If unset, and always under `run`, no probes are served."""


class Config(Section):
    """All the settings of a run: a few top-level keys, and one section for each table of the TOML file."""

    config_version: Literal[1] = 1
    """The version of this file's format."""
    name: Name | None = None
    """Topics are called `<name>.<topic>`. If unset, the run folder's name with a local broker, or else the run's id."""
    seed: int = Field(0, ge=0, lt=2**63)
    """Decides the order of tasks and the sampling noise."""
    steps: int = Field(60, ge=1)
    """Optimiser steps in the whole run. Raise it to continue a finished run."""
    model: ModelConfig = ModelConfig()
    kafka: KafkaConfig = KafkaConfig()
    store: StoreConfig = StoreConfig()
    tasks: TasksConfig = TasksConfig()
    make: MakeConfig = MakeConfig()
    sft: SftConfig = SftConfig()
    sandbox: SandboxConfig = SandboxConfig()
    agent: AgentConfig = AgentConfig()
    proxy: ProxyConfig = ProxyConfig()
    sampling: SamplingConfig = SamplingConfig()
    trainer: TrainerConfig = TrainerConfig()
    length_penalty: LengthPenaltyConfig = LengthPenaltyConfig()
    weights: WeightsConfig = WeightsConfig()
    engine: EngineConfig = EngineConfig()
    devices: DevicesConfig = DevicesConfig()
    sglang: SGLangConfig = SGLangConfig()
    rollout: RolloutConfig = RolloutConfig()
    controller: ControllerConfig = ControllerConfig()
    node: NodeConfig = NodeConfig()
    eval: EvalConfig = EvalConfig()
    monitor: MonitorConfig = MonitorConfig()
    health: HealthConfig = HealthConfig()

    @property
    def initial_model(self) -> str:
        """The model that version 0 is made from: the warm-started one if there is a warm start."""
        return str(self.sft.dir) if self.sft.steps and self.sft.dir else self.model.name

    def by_set(self) -> dict[str | None, Self]:
        """The config under which each task set's episodes run and are graded, by the set's name."""
        agents = {task_set.name: self.agent.with_keys(task_set.agent) for task_set in self.tasks.sets}
        return {
            name: self.model_copy(
                update={"tasks": self.tasks.of_set(name), "agent": agents.get(name or "", self.agent)}
            )
            for name in self.tasks.set_names
        }

    def programs(self) -> list[Harness]:
        """The harnesses of all task sets that are external programs."""
        return [harness for config in self.by_set().values() for harness in config.agent.programs()]

    @model_validator(mode="after")
    def _each_set_has_a_valid_agent(self) -> Self:
        for task_set in self.tasks.sets:
            try:
                self.agent.with_keys(task_set.agent)
            except ValidationError as error:
                raise ValueError(f"the set {task_set.name} has a bad agent: {first_problem(error)}") from error
        return self

    @model_validator(mode="after")
    def _staleness_bound_is_reachable(self) -> Self:
        needed = self.weights.publish_every - 1
        if self.trainer.max_staleness < needed:
            raise ValueError(
                f"weights.publish_every = {self.weights.publish_every} leaves tokens up to {needed} steps stale, "
                f"over trainer.max_staleness = {self.trainer.max_staleness}; raise the bound or publish more often"
            )
        return self

    @model_validator(mode="after")
    def _a_batch_can_be_open(self) -> Self:
        if (self.trainer.open_groups or self.trainer.batch_groups) < self.trainer.batch_groups:
            raise ValueError(f"trainer.open_groups must be at least trainer.batch_groups = {self.trainer.batch_groups}")
        return self

    @model_validator(mode="after")
    def _groups_can_differ(self) -> Self:
        if self.trainer.refill_batches and self.sampling.group_size < 2:
            raise ValueError("trainer.refill_batches would drop every group of one episode; raise sampling.group_size")
        return self

    @model_validator(mode="after")
    def _evaluated_steps_are_published(self) -> Self:
        if self.eval.every and self.eval.every % self.weights.publish_every:
            raise ValueError(f"eval.every must be a multiple of weights.publish_every = {self.weights.publish_every}")
        return self

    @model_validator(mode="after")
    def _precision_keeps_small_gradients(self) -> Self:
        if self.trainer.mixed_precision and self.model.dtype == "float16":
            raise ValueError("trainer.mixed_precision would lose small gradients in float16; use bfloat16")
        return self

    @model_validator(mode="after")
    def _quantised_weights_can_be_served(self) -> Self:
        if self.model.quantization and self.model.dtype != "bfloat16":
            raise ValueError("model.quantization needs model.dtype = bfloat16, which holds its values exactly")
        return self

    @model_validator(mode="after")
    def _adapters_can_be_trained(self) -> Self:
        if self.trainer.lora_rank and self.model.quantization:
            raise ValueError("trainer.lora_rank cannot be combined with model.quantization; unset one")
        if self.trainer.lora_rank and self.trainer.optimizer == "muon":
            raise ValueError("trainer.lora_rank leaves Muon no matrix to update; set trainer.optimizer = adamw")
        return self

    @model_validator(mode="after")
    def _replicas_divide_the_ranks(self) -> Self:
        if len(self.devices.trainer) % self.trainer.replicas:
            raise ValueError(f"trainer.replicas = {self.trainer.replicas} must divide the length of devices.trainer")
        if self.trainer.ranks_per_replica and self.trainer.replicas > 1:
            raise ValueError("set either trainer.replicas or trainer.ranks_per_replica")
        return self
