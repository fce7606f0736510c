"""The node service: delivers new weights to the inference engines of one machine, as the weight controller directs.

It downloads each version, shares it with other nodes, builds and verifies it on local disk, and updates the engines.
"""

import anyio.to_thread

from swe_events.config import Config
from swe_events.service import health
from swe_events.service.admin_key import admin_key
from swe_events.service.http import listen, serve_http
from swe_events.store import open_store
from swe_events.weight_sync.node import open_local_node
from swe_events.weight_sync.remote import RemoteNode, node_app


async def serve(config: Config) -> None:
    """Answer the weight controller and the other nodes over HTTP until cancelled."""
    health.not_ready("checking the store")
    store = open_store(config)
    await anyio.to_thread.run_sync(store.check)
    with listen(config.node.host, config.node.port, "node.port") as listener:
        async with open_local_node(config, store, RemoteNode) as node:
            health.ready()
            await serve_http(node_app(node, admin_key()), listener)
