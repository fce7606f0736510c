"""The local engine's decoding loop: continuous batching with chunked prefill.

One forward pass decodes every running request and prefills part of the new ones. A model that runs on its own cache
needs a pass for each request instead (`sequential.py`).

A node is one token in the prefix cache's tree, and a request's path is the nodes of its tokens. A node is computed once
a forward pass has filled its slot in the KV cache. A token's keep-set is the ids that top-p and top-k left to sample it
from.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from swe_events.config.settings import EngineConfig
from swe_events.engines.local.attention import KVCache, NewNodes, forward_requests
from swe_events.engines.local.prefix_cache import CachedToken, PrefixCache
from swe_events.engines.local.protocol import DecodeRequest, SampledToken
from swe_events.engines.local.sampling import KeepSet, KeepSetSettings, find_keep_set
from swe_events.engines.local.sequential import SequentialPasses
from swe_events.events.routing import to_smallest_uint
from swe_events.models.cores import available_threads
from swe_events.models.head import head_logits
from swe_events.models.methods import Method
from swe_events.models.policy import choice_of
from swe_events.models.precision import ComputeDtype, computing_in
from swe_events.models.routers import Routers
from swe_events.models.tokenizer import Tokenizer

_PREFILL_TOKENS_PER_STEP = 512
_MAX_CACHED_KEEP_SET = 64
_HIDDEN_STATES = -1
"""The index of an extra KV cache layer for each node's last hidden state, so a cached token needs no forward pass."""


@dataclass
class _Running:
    """A request that has been admitted, and its nodes in the prefix cache."""

    request: DecodeRequest
    path: list[CachedToken] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)
    computed: int = 0
    """How many of the path's leading nodes are known to be computed."""


class Decoder:
    """Samples tokens for requests. Not thread-safe: the scheduler's thread owns it.

    Between steps, the last node of every running request is still to be computed. So after a weight update, each new
    token comes from a pass with the new weights.
    """

    def __init__(
        self, model: PreTrainedModel, tokenizer: Tokenizer, config: EngineConfig, dtype: ComputeDtype = "float32"
    ) -> None:
        self._computed_nodes = 0
        self._model = model
        self._tokenizer = tokenizer
        self._config = config
        self._dtype = dtype
        self._routers = Routers(model)
        method = choice_of(model).method
        self._sequential = None
        if method is not Method.TREE:
            self._sequential = SequentialPasses(model, self._routers, use_cache=method is Method.CACHE)
        self._kv = KVCache()
        self._cache = PrefixCache(self._kv, config.max_total_tokens)
        self._own_threads = torch.get_num_threads()
        self._waiting: deque[DecodeRequest] = deque()
        self._running: list[_Running] = []
        self._end_tokens = set(tokenizer.end_tokens)

    @property
    def computed_tokens(self) -> int:
        """How many tokens have gone through the model."""
        return self._computed_nodes + (self._sequential.recomputed_tokens if self._sequential else 0)

    @property
    def holds_kv(self) -> bool:
        """Whether any request is running, and so depends on the KV cache."""
        return bool(self._running)

    @property
    def has_work(self) -> bool:
        return bool(self._waiting or self._running)

    def submit(self, requests: list[DecodeRequest]) -> None:
        self._waiting += requests

    def flush_cache(self) -> None:
        """Invalidate the prefix cache, so that requests admitted from now on reuse nothing computed so far."""
        self._cache.invalidate()

    def retract(self) -> None:
        """Put the running requests back in the queue and drop all KV, which is recomputed when they start again."""
        for running in reversed(self._running):
            running.request.retractions += 1
            self._waiting.appendleft(running.request)
            self._cache.release(running.path)
        self._running = []
        self.flush_cache()

    def forget_finished(self) -> None:
        """Remove finished and aborted requests, and release their nodes in the prefix cache."""
        for running in self._running:
            if running.request.finish_reason:
                self._cache.release(running.path)
        self._running = [running for running in self._running if not running.request.finish_reason]
        self._waiting = deque(request for request in self._waiting if not request.finish_reason)

    @torch.inference_mode()
    def step(self, version: str) -> None:
        """Run one forward pass, and sample the next token of each request whose whole path is then computed.

        A request samples again if its new token is already in the cache. Tokens are labelled with the weight `version`.
        """
        self._admit()
        threads = available_threads(self._own_threads, self._config.borrowed_threads or 0)
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)
        self._compute()
        ready = self._running
        while ready := [running for running in ready if _can_sample(running)]:
            for running, keep_set in zip(ready, self._keep_sets(ready), strict=True):
                self._advance(running, keep_set, version)
        self.forget_finished()
        if self._sequential:
            self._sequential.save_all_but({node for running in self._running for node in running.path[-2:-1]})

    def _admit(self) -> None:
        """Start waiting requests while they fit. Each reserves KV slots for `max_new_tokens`, so it cannot run out."""
        reserved = sum(_tokens_left(running.request) for running in self._running)
        while self._waiting and len(self._running) < self._config.max_running_requests:
            request = self._waiting[0]
            tokens = request.prompt + request.output_ids
            cached = self._cache.match(tokens)
            needed = len(tokens) - sum(node.users > 0 for node in cached) + _tokens_left(request)
            if self._running and self._cache.used + reserved + needed > self._config.max_total_tokens:
                return
            self._waiting.popleft()
            request.cached_tokens = min(len(cached), len(request.prompt))
            reserved += _tokens_left(request)
            self._running.append(_Running(request))
            self._extend(self._running[-1], tokens)

    def _extend(self, running: _Running, tokens: list[int]) -> None:
        self._cache.extend(running.path, tokens)
        running.slots += [node.slot for node in running.path[len(running.slots) :]]

    def _compute(self) -> None:
        """Run one forward pass over each decoding request's last node and a limited number of prompt nodes."""
        nodes: dict[CachedToken, None] = {}
        spans = []
        budget = _PREFILL_TOKENS_PER_STEP
        for running in self._running:
            path = running.path
            start = running.computed
            while start < len(path) and path[start].is_computed:
                start += 1
            running.computed = start
            while start < len(path) and path[start] in nodes:  # Skip nodes that another request added to this pass.
                start += 1
            stop = len(path)
            if stop - start > 1:  # Prefill counts against the budget, and decoding does not.
                stop = min(stop, start + budget)
                budget -= stop - start
            if start < stop:
                nodes |= dict.fromkeys(path[start:stop])
                spans.append((running, start, stop))
        with computing_in(self._dtype, self._model.device):
            if self._sequential:
                for running, start, stop in spans:
                    self._record(running.path[start:stop], *self._sequential.compute(running.path, start, stop))
            elif spans:
                requests = [
                    NewNodes([node.token for node in running.path[start:stop]], running.slots[:stop])
                    for running, start, stop in spans
                ]
                with self._routers.routing():
                    hidden = forward_requests(self._model, requests, self._kv)
                self._record(list(nodes), hidden, self._routers.own_choices() if self._routers.layers else None)

    def _record(self, nodes: list[CachedToken], hidden: Tensor, choices: Tensor | None) -> None:
        """Mark nodes as computed, and keep their hidden states and their routers' choices."""
        new_slots = torch.tensor([node.slot for node in nodes], device=hidden.device)
        self._kv.write(_HIDDEN_STATES, new_slots, hidden.float())
        experts = None if choices is None else to_smallest_uint(choices.cpu().numpy())
        for row, node in enumerate(nodes):
            node.is_computed = True
            node.experts = None if experts is None else experts[row]
        self._computed_nodes += len(nodes)

    def _keep_sets(self, ready: list[_Running]) -> list[KeepSet]:
        """The keep-set of each request's next token. The output head runs once for each node that has none cached."""
        wanted = [(running.path[-1], _keep_set_settings(running.request)) for running in ready]
        found = {(node, settings): node.keep_sets.get(settings) for node, settings in wanted}
        uncached = list(dict.fromkeys(node for (node, _), keep_set in found.items() if keep_set is None))
        rows = head_logits(self._model, self._hidden_states(uncached)) if uncached else ()
        logits = dict(zip(uncached, rows, strict=True))
        keep_sets = {}
        for (node, settings), cached in found.items():
            keep_set = cached or find_keep_set(logits[node], *settings)
            keep_sets[node, settings] = keep_set
            if len(keep_set.ids) <= _MAX_CACHED_KEEP_SET and len(node.keep_sets) < 2:
                node.keep_sets[settings] = keep_set
        return [keep_sets[key] for key in wanted]

    def _hidden_states(self, nodes: list[CachedToken]) -> Tensor:
        return self._kv.read(_HIDDEN_STATES, [node.slot for node in nodes])

    def _advance(self, running: _Running, keep_set: KeepSet, version: str) -> None:
        """Sample one token for a request whose whole path is computed."""
        request = running.request
        if request.body.return_routed_experts:
            # Record only new tokens' experts, so that recomputing after `retract` does not replace the earlier choices.
            unrecorded = running.path[len(request.experts) :]
            request.experts += [node.experts for node in unrecorded if node.experts is not None]
        if request.scored_prompt_start is not None and not request.prompt_log_probs:
            self._score_prompt(request, running.path)
        if request.params.max_new_tokens:
            request.output.append(_sample(request, keep_set, version))
        request.finish_reason = self._finish_reason(request)
        if not request.finish_reason:
            self._extend(running, [request.output[-1].id])

    def _score_prompt(self, request: DecodeRequest, path: list[CachedToken]) -> None:
        """Fill in the prompt's log-probabilities, 256 tokens at a time. As in SGLang, the first is None."""
        scores: list[float | None] = [None]
        for start in range(request.scored_prompt_start or 0, len(request.prompt) - 1, 256):
            targets = torch.tensor(request.prompt[start + 1 : start + 257], device=self._model.device)
            hidden = self._hidden_states(path[start : start + len(targets)])
            log_probs = head_logits(self._model, hidden).log_softmax(-1)
            scores += log_probs.gather(1, targets[:, None]).flatten().tolist()
        request.prompt_log_probs = scores

    def _finish_reason(self, request: DecodeRequest) -> dict[str, Any] | None:
        """Why the request is finished, in SGLang's format, or None if it is not."""
        params = request.params
        if request.output:
            last = request.output[-1].id
            if not params.ignore_eos and (last in self._end_tokens or last in (params.stop_token_ids or ())):
                return {"type": "stop", "matched": last}
            stops = params.stop_strings
            if stops:
                longest = max(len(stop.encode()) for stop in stops)
                recent = request.output[-longest - 1 :]
                tail = self._tokenizer.decode([token.id for token in recent])
                for stop in stops:
                    if stop in tail:
                        return {"type": "stop", "matched": stop}
        if len(request.output) >= params.max_new_tokens:
            return {"type": "length", "length": params.max_new_tokens, "ignored_stop": None}
        return None


def _can_sample(running: _Running) -> bool:
    return running.path[-1].is_computed and not running.request.finish_reason


def _tokens_left(request: DecodeRequest) -> int:
    return request.params.max_new_tokens - len(request.output)


def _keep_set_settings(request: DecodeRequest) -> KeepSetSettings:
    params = request.params
    return params.temperature, params.top_p, params.top_k, params.min_p


def _sample(request: DecodeRequest, keep_set: KeepSet, version: str) -> SampledToken:
    rank = keep_set.draw(request.seed, len(request.prompt) + len(request.output))
    kept = (keep_set.ids, keep_set.log_probs) if request.body.return_sampling_mask else ([], [])
    return SampledToken(keep_set.ids[rank], version, keep_set.full_log_probs[rank], *kept, rank)
