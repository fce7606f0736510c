"""Running torch code without memory or arithmetic, and counting the bytes that its tensors would take.

Floating-point tensors are fake: they have only a shape. Integers stay real, as code branches on them.
"""

import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn
from torch._guards import active_fake_mode
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from swe_events.models.experts import ExpertShape

_aten = torch.ops.aten
_FACTORIES = {_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.zeros, _aten.ones, _aten.full}
_DEVICE_OF = torch.ops.prim.device.default
_META = torch.device("meta")
_REAL_DTYPES = {torch.int64, torch.int32, torch.bool}


class FakeRun(TorchDispatchMode):
    """A block in which tensors are fake, and `live` and `peak` count their bytes. Routers use all experts equally."""

    def __init__(self, experts: ExpertShape | None, timeout_s: float) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.live = 0
        self.peak = 0
        self._experts = experts
        self._timeout_s = timeout_s
        self._started = time.monotonic()
        self._fake = FakeTensorMode(allow_non_fake_inputs=True)
        self._sizes: dict[int, int] = {}
        self._is_counting = True

    @contextmanager
    def active(self) -> Iterator[None]:
        resize = torch.UntypedStorage.resize_

        def counted_resize(storage: torch.UntypedStorage, size: int) -> None:  # This is how FSDP frees a layer.
            resize(storage, size)
            if id(storage) in self._sizes:
                self._count(id(storage), size)

        with (
            mock.patch.object(torch.UntypedStorage, "resize_", counted_resize),
            mock.patch.object(FakeTensor, "numpy", lambda tensor: np.zeros(tensor.shape, np.float32)),
            mock.patch.object(FakeTensor, "tolist", lambda tensor: np.zeros(tensor.shape).tolist()),
            self,
        ):
            yield

    @contextmanager
    def on_host(self) -> Iterator[None]:
        """A block whose new tensors would not be on the device, and are not counted."""
        self._is_counting = False
        try:
            yield
        finally:
            self._is_counting = True

    def peak_of(self, job: Callable[[], object]) -> int:
        """Run a job, and return the most bytes that were live meanwhile."""
        self.peak = self.live
        job()
        return self.peak

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind not in (Tensor, nn.Parameter, FakeTensor) for kind in types):
            return NotImplemented  # A DTensor comes back here with its local tensor.
        if active_fake_mode():  # A DTensor is working out a result's shape, on whole tensors that never exist.
            return function(*args, **kwargs or {})
        if function is _DEVICE_OF:  # Most calls are this one.
            return args[0].fake_device
        if time.monotonic() - self._started > self._timeout_s:
            raise TimeoutError(f"it takes over {self._timeout_s:g} s")
        result = self._compute(function, FakeTensor in types, args, kwargs or {})
        if not function.is_view:
            for tensor in (result,) if isinstance(result, Tensor) else tree_leaves(result):
                if type(tensor) in (Tensor, FakeTensor) and not tensor.is_meta:
                    self._track(tensor.untyped_storage())
        return result

    def _compute(self, function: Any, has_fake_input: bool, args: Any, kwargs: dict[str, Any]) -> Any:
        if not has_fake_input:
            is_factory = function.overloadpacket in _FACTORIES
            return self._create(function, args, kwargs) if is_factory else function(*args, **kwargs)
        if function is _aten._local_scalar_dense.default:
            return 1.0 if args[0].is_floating_point() else 1
        if function is _aten._to_copy.default and kwargs.get("device") == _META:  # A plain meta tensor is faster.
            return torch.empty(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype, device=_META)
        with self._fake:
            result = function(*args, **kwargs)
        if function is _aten.topk.default and self._experts:
            values, indices = result
            if (args[0].shape[-1], indices.shape[-1]) == (self._experts.per_layer, self._experts.per_token):
                return values, torch.arange(indices.numel()).view(indices.shape) % self._experts.per_layer
        return result

    def _create(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        like = args[0] if isinstance(args[0], Tensor) else None
        device = kwargs.get("device") or (like.device if like is not None else torch.device("cpu"))
        shaped = function(*args, **kwargs | {"device": _META})
        if device.type == "meta" or shaped.dtype in _REAL_DTYPES or (like is not None and not like.is_meta):
            return function(*args, **kwargs)
        with self._fake:
            return torch.empty_strided(shaped.shape, shaped.stride(), dtype=shaped.dtype)

    def _track(self, storage: torch.UntypedStorage) -> None:
        key = id(storage)
        if key not in self._sizes:
            weakref.finalize(storage, self._forget, key)
            self._count(key, storage.nbytes() if self._is_counting else 0)

    def _count(self, key: int, size: int) -> None:
        self.live += size - self._sizes.get(key, 0)
        self._sizes[key] = size
        self.peak = max(self.peak, self.live)

    def _forget(self, key: int) -> None:
        self.live -= self._sizes.pop(key)
