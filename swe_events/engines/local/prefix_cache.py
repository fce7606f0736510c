"""The local engine's prefix cache: a tree of tokens, each with a slot in the KV cache.

Requests that start with the same tokens share those tokens' nodes, whether or not they run at the same time. Nodes that
no request uses stay until their slots are needed, and the least recently used go first.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from swe_events.engines.local.attention import KVCache
from swe_events.engines.local.sampling import KeepSet, KeepSetSettings
from swe_events.events.routing import ExpertIds


@dataclass(eq=False, slots=True, weakref_slot=True)
class CachedToken:
    """A node of the prefix cache: one token after one particular prefix, and its slot in the KV cache."""

    token: int
    slot: int
    parent: "CachedToken | None"
    children: dict[int, "CachedToken"] = field(default_factory=dict)
    users: int = 0
    """A reference count: how many running requests have it on their path."""
    is_computed: bool = False
    """Whether a forward pass has filled its slot."""
    experts: ExpertIds | None = None
    """[layers, k]: the experts chosen for it, in an MoE model."""
    keep_sets: dict[KeepSetSettings, KeepSet] = field(default_factory=dict)
    """The next token's keep-sets (the ids it may be sampled from), by sampling settings. Only small ones are cached."""


class PrefixCache:
    """A trie of at most `capacity` tokens, with LRU eviction. Callers must keep `used` within the capacity."""

    def __init__(self, kv: KVCache, capacity: int) -> None:
        self.used = 0
        """The number of nodes that running requests hold."""
        self._kv = kv
        self._capacity = capacity
        self._size = 0
        self._root = CachedToken(-1, -1, None)
        self._evictable: OrderedDict[CachedToken, None] = OrderedDict()
        """The leaves that have no user, oldest first."""

    def match(self, tokens: Sequence[int]) -> list[CachedToken]:
        """The nodes of the longest cached prefix."""
        path = []
        node = self._root
        for token in tokens:
            if token not in node.children:
                break
            node = node.children[token]
            path.append(node)
        return path

    def extend(self, path: list[CachedToken], tokens: Sequence[int]) -> None:
        """Append these tokens' nodes to a request's path, and protect them from eviction until `release`."""
        for token in tokens:
            parent = path[-1] if path else self._root
            node = parent.children.get(token) or self._add(parent, token)
            self._evictable.pop(node, None)
            self.used += not node.users
            node.users += 1
            path.append(node)

    def release(self, path: list[CachedToken]) -> None:
        """Drop a request's hold on its path. The nodes stay cached until they are evicted."""
        for node in path:
            node.users -= 1
            self.used -= not node.users
        if path and not path[-1].users and not path[-1].children:
            self._evictable[path[-1]] = None

    def invalidate(self) -> None:
        """Empty the cache, as when the weights change. Running requests keep their nodes; new ones cannot use them."""
        self._root = CachedToken(-1, -1, None)
        while self._evictable:
            self._evict()

    def _add(self, parent: CachedToken, token: int) -> CachedToken:
        if self._size >= self._capacity:
            self._evict()
        [slot] = self._kv.allocate(1)
        self._size += 1
        parent.children[token] = CachedToken(token, slot, parent)
        return parent.children[token]

    def _evict(self) -> None:
        """Free the least recently used leaf. If its parent becomes an unused leaf, the parent is next to be evicted."""
        node, _ = self._evictable.popitem(last=False)
        parent = node.parent
        assert parent
        del parent.children[node.token]
        self._kv.release([node.slot])
        self._size -= 1
        if parent.parent and not parent.users and not parent.children:
            self._evictable[parent] = None
            self._evictable.move_to_end(parent, last=False)
