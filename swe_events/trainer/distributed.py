"""A trainer's ranks and the messages between them: one process alone, or as many as `torchrun` started.

Ranks exchange plain bytes, because torch's object collectives would unpickle what comes over the network.
"""

import os
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from datetime import timedelta
from threading import Thread
from typing import Literal, Self, TypeVar, get_args

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from swe_events.config import Config
from swe_events.config.settings import TrainerConfig
from swe_events.errors import SUPERVISED, RunError
from swe_events.logs import log_fatal
from swe_events.models.policy import choose_device
from swe_events.models.precision import uses_mixed_precision
from swe_events.trainer.context_parallel import ContextGroup

Result = TypeVar("Result")
Channel = Literal["step", "checkpoints", "versions", "episodes"]
"""A process group for messages. Jobs that run at the same time each have their own."""

_MESSAGE_TIMEOUT = timedelta(days=365)
"""In effect no timeout, as rank 0 may wait any time for a batch. A dead rank is detected by its closed connections."""


@dataclass(frozen=True)
class Ranks:
    """This process's place among the trainer's ranks, and collectives over them. By default, a lone process.

    The `size` ranks form `replicas` data-parallel copies of the model, and FSDP shards each copy over its ranks.
    """

    device: torch.device
    rank: int = 0
    size: int = 1
    replicas: int = 1
    mesh: DeviceMesh | None = None
    _groups: Mapping[Channel, dist.ProcessGroup] = field(default_factory=dict)
    context: ContextGroup = field(default_factory=ContextGroup)
    """The consecutive ranks, this one among them, that share their micro-batches by context parallelism."""
    expert_mesh: DeviceMesh | None = None
    """With expert parallelism, the ranks as [replica, expert_shard, expert, tensor]. The last axis has one rank."""
    _channel: Channel = "step"

    @property
    def data_parallel_size(self) -> int:
        """The number of parts that a batch is split into."""
        return self.size // self.context.size

    @property
    def _messages(self) -> dist.ProcessGroup:
        return self._groups[self._channel]

    @property
    def in_first_replica(self) -> bool:
        """Whether this rank is in the first replica, whose ranks together hold each element of the model once."""
        return self.rank < self.size // self.replicas

    @property
    def own_replica(self) -> range:
        """The ranks of this rank's replica."""
        size = self.size // self.replicas
        return range(self.size)[self.rank - self.rank % size :][:size]

    def on_channel(self, channel: Channel) -> Self:
        """The same ranks on another process group, so that a background thread can communicate independently."""
        return replace(self, _channel=channel)

    def start_thread(self, job: Callable[[], Result]) -> Future[Result]:
        """Run a job in the background. On ranks above 0, its failure ends the process.

        Such a rank only acts on rank 0's commands, and rank 0 would send none while it waits for this job.
        """
        future = Future[Result]()

        def run() -> None:
            try:
                future.set_result(job())
            except BaseException as error:
                if self.rank:
                    os._exit(log_fatal(error))
                future.set_exception(error)

        Thread(target=run, daemon=True).start()  # A daemon, so that a process can exit while it waits for a dead rank.
        return future

    def gather(self, data: bytes) -> list[bytes]:
        """All-gather: every rank's bytes, on every rank."""
        return self.exchange([data] * self.size)

    def gather_numbers(self, *numbers: float) -> NDArray[np.float64]:
        """All-gather numbers into an array of [ranks, numbers]."""
        rows = self.gather(np.array(numbers, np.float64).tobytes())
        return np.array([np.frombuffer(row) for row in rows])

    def broadcast(self, data: bytes = b"") -> bytes:
        """Rank 0 passes some bytes, and every rank returns them."""
        if self.size == 1:
            return data
        size = torch.tensor(len(data))
        dist.broadcast(size, 0, self._messages)
        shared = torch.empty(int(size), dtype=torch.uint8) if self.rank else _as_tensor(data)
        dist.broadcast(shared, 0, self._messages)
        return shared.numpy().tobytes()

    def send_to(self, target: int, tag: int, data: bytes) -> None:
        """Send a message to the thread of rank `target` that calls `receive_from` with this tag."""
        dist.send(torch.tensor(len(data)), target, self._messages, tag)
        if data:
            dist.send(_as_tensor(data), target, self._messages, tag)

    def receive_from(self, source: int, tag: int) -> bytes:
        """Wait for the next message with this tag from rank `source`."""
        size = torch.tensor(0)
        dist.recv(size, source, self._messages, tag)
        return self.receive(int(size), source, tag) if size else b""

    @contextmanager
    def sending(self, messages: Sequence[bytes], targets: Sequence[int]) -> Iterator[None]:
        """Send every message to every target rank while the block runs. Each target must `receive` them in order."""
        with warnings.catch_warnings(action="ignore"):  # torch warns of read-only buffers, which we only read.
            tensors = [torch.frombuffer(data, dtype=torch.uint8) for data in messages]
        transfers = [dist.isend(tensor, target, self._messages) for tensor in tensors for target in targets]
        yield
        for transfer in filter(None, transfers):
            transfer.wait()

    def receive(self, size: int, source: int, tag: int = 0) -> bytes:
        """Receive a message of `size` bytes that rank `source` is `sending`."""
        data = torch.empty(size, dtype=torch.uint8)
        dist.recv(data, source, self._messages, tag)
        return data.numpy().tobytes()

    def use_device(self) -> None:
        """Make this rank's GPU the current device. CUDA keeps that setting per thread."""
        if self.device.type == "cuda" and self.device.index is not None:
            torch.cuda.set_device(self.device)

    def wait_for_device(self) -> None:
        """Block until a GPU has done the work that is queued on it."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def side_stream(self) -> AbstractContextManager[object]:
        """A block whose work on a GPU runs beside training's, and does not queue with it."""
        return torch.cuda.stream(torch.cuda.Stream(self.device)) if self.device.type == "cuda" else nullcontext()

    def maximum(self, tensor: Tensor) -> Tensor:
        """Replace a tensor on the device by its elementwise maximum over all ranks, and return it."""
        if self.size > 1:
            dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor

    def exchange_on_device(self, data: Tensor, sent_sizes: list[int], incoming_sizes: list[int]) -> list[Tensor]:
        """All-to-all: cut `data` into a part for each rank, and return the part that each rank sent here."""
        incoming = data.new_empty(sum(incoming_sizes))
        dist.all_to_all_single(incoming, data, incoming_sizes, sent_sizes)
        return list(incoming.split(incoming_sizes))

    def exchange(self, outgoing: Sequence[bytes]) -> list[bytes]:
        """All-to-all: send `outgoing[n]` to rank n, and return what each rank sent here."""
        if self.size == 1:
            return list(outgoing)
        sent_sizes = [len(message) for message in outgoing]
        incoming_sizes = torch.empty(self.size, dtype=torch.long)
        dist.all_to_all_single(incoming_sizes, torch.tensor(sent_sizes), group=self._messages)
        data = _as_tensor(*outgoing)
        incoming = data.new_empty(int(incoming_sizes.sum()))
        dist.all_to_all_single(incoming, data, incoming_sizes.tolist(), sent_sizes, group=self._messages)
        return [message.numpy().tobytes() for message in incoming.split(incoming_sizes.tolist())]


def _as_tensor(*parts: bytes) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(bytearray().join(parts), np.uint8))


@contextmanager
def join_ranks(config: Config) -> Iterator[Ranks]:
    """Join `torchrun`'s process group for the length of the block. Without `torchrun`, be the only rank."""
    device = choose_device(config.model.device)
    under_torchrun = "LOCAL_RANK" in os.environ
    rank = int(os.environ["RANK"]) if under_torchrun else 0
    size = int(os.environ["WORLD_SIZE"]) if under_torchrun else 1
    count_replicas(config.trainer, size)
    if device.type == "cuda":
        enforce_determinism()
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) if under_torchrun else device.index or 0)
        torch.cuda.set_device(device)
    store: dist.Store | None = None
    if not under_torchrun:
        if not uses_mixed_precision(config, device):
            yield Ranks(device)
            return
        # Mixed precision is FSDP's, which needs a process group.
        store = dist.HashStore()
        for library in ("GLOO", "NCCL"):
            os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo")
    elif SUPERVISED in os.environ:  # Rendezvous through a file, as torch's default opens a port on every interface.
        store = dist.FileStore(f"{tempfile.gettempdir()}/ranks-{os.environ['MASTER_PORT']}", size)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", store=store, rank=rank, world_size=size)
    groups = {}
    for channel in get_args(Channel):
        group = dist.new_group(backend="gloo", timeout=_MESSAGE_TIMEOUT)
        assert isinstance(group, dist.ProcessGroup)
        groups[channel] = group
    try:
        yield replace(arrange_ranks(config.trainer, device), _groups=groups)
    except BaseException:
        if size == 1:  # With several ranks, this could wait for one that has died.
            dist.destroy_process_group()
        raise
    dist.destroy_process_group()


def arrange_ranks(config: TrainerConfig, device: torch.device) -> Ranks:
    """Arrange the default process group's ranks for each kind of parallelism. All ranks call this together."""
    rank = dist.get_rank()
    size = dist.get_world_size()
    replicas = count_replicas(config, size)
    shards = size // replicas
    mesh = init_device_mesh(device.type, (replicas, shards), mesh_dim_names=("replica", "shard"))
    ranks = Ranks(device, rank, size, replicas, mesh if replicas > 1 else mesh["shard"])
    if config.context_parallel > 1:
        group, _ = dist.new_subgroups(config.context_parallel)
        ranks = replace(ranks, context=ContextGroup(rank % config.context_parallel, config.context_parallel, group))
    if config.expert_parallel > 1:
        axes = {"replica": replicas, "expert_shard": shards // config.expert_parallel}
        axes |= {"expert": config.expert_parallel, "tensor": 1}
        ranks = replace(ranks, expert_mesh=init_device_mesh(device.type, (*axes.values(),), mesh_dim_names=(*axes,)))
    return ranks


def count_replicas(config: TrainerConfig, size: int) -> int:
    """The number of replicas on `size` ranks. Raises `RunError` if the config's parallelism does not divide them."""
    for key in ("ranks_per_replica", "replicas", "context_parallel"):
        divisor = getattr(config, key) or 1
        if size % divisor:
            raise RunError(f"trainer.{key} = {divisor} does not divide the trainer's {size} ranks; change either")
    replicas = size // config.ranks_per_replica if config.ranks_per_replica else config.replicas
    if size // replicas % config.expert_parallel:
        raise RunError(
            f"trainer.expert_parallel = {config.expert_parallel} does not divide a replica's {size // replicas} ranks; "
            "change either"
        )
    return replicas


def enforce_determinism() -> None:
    """Allow only deterministic kernels, as a step that is repeated after a crash must give the same bits."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
