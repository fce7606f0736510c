import ast
import importlib.util
import json
import sys

import httpx
import pytest

from tests.contract.downloads import sglang_types

TYPES = {
    "/generate": "GenerateRequest",
    "/pause_generation": "PauseGenerationRequest",
    "/continue_generation": "ContinueGenerationRequest",
    "/abort_request": "AbortRequest",
    "/update_weights_from_disk": "UpdateWeightsFromDiskRequest",
    "/begin_weight_update": "BeginWeightUpdateRequest",
    "/plugin_weight_update": "PluginWeightUpdateRequest",
    "/end_weight_update": "EndWeightUpdateRequest",
}
# `/health` is not among these: during a pause it hangs, and then leaves SGLang reported as not ready.
UNTYPED = {"/model_info", "/server_info", "/weights_checker", "/ready"}


@pytest.fixture(scope="session")
def check_request():
    spec = importlib.util.spec_from_file_location("sglang_api_types", sglang_types() / "api_types.py")
    spec.loader.exec_module(api := sys.modules.setdefault(spec.name, importlib.util.module_from_spec(spec)))
    # The server reads some fields of a generate request that its public type does not list.
    classes = ast.parse((sglang_types() / "io_struct.py").read_text()).body
    [inner] = [each for each in classes if getattr(each, "name", None) == "GenerateReqInput"]
    also_known = {
        "/generate": {field.target.id for field in inner.body if isinstance(field, ast.AnnAssign)},
        "/begin_weight_update": {"payload"},  # Sent only to the local engine.
    }

    def check(route, body):
        kind = getattr(api, TYPES[route])
        kind.from_json_value(body)
        # SGLang would ignore a misspelt key.
        assert body.keys() - kind.__struct_fields__ <= also_known.get(route, set())

    return check


@pytest.fixture
def checked_requests(check_request, monkeypatch):
    """Each request that the test sends must pass SGLang's own types. Lists their routes and bodies."""
    sent, send = [], httpx.AsyncClient.send

    async def checking(client, request, **options):
        if (route := request.url.path) not in UNTYPED:
            sent.append((route, json.loads(request.content)))
            check_request(*sent[-1])
        return await send(client, request, **options)

    monkeypatch.setattr(httpx.AsyncClient, "send", checking)
    return sent
