"""Agent libraries at their defaults, against a real model. `make test-clients` builds their environment."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from clients import round_trips

from sideloop_apps.server import start
from support import share

pytestmark = pytest.mark.slow

PYTHON = Path(os.environ.get("SIDELOOP_CLIENTS_PYTHON", Path(sys.prefix, "clients", "bin", "python")))
NO_TELEMETRY = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "OTEL_SDK_DISABLED": "true",
}


@pytest.fixture(scope="module")
def granite():
    if not PYTHON.exists():
        pytest.skip("`make test-clients` builds the clients' environment")
    yield from share("ibm-granite/granite-4.0-350m")


@pytest.mark.parametrize("way", ["whole", "streamed"])
@pytest.mark.parametrize("client", round_trips.CLIENTS)
def test_a_tool_round_trip(granite, client, way, tmp_path):
    with start(granite, served_model_name=round_trips.MODEL, api_key="key") as server:
        # None of this process's variables, which may hold real keys, proxies or tracing.
        variables = NO_TELEMETRY | {"HOME": str(tmp_path), "OPENAI_API_KEY": "key", "ANTHROPIC_API_KEY": "key"}
        variables |= {"OPENAI_BASE_URL": f"{server.url}/v1", "ANTHROPIC_BASE_URL": server.url}
        run = subprocess.run(
            [PYTHON, round_trips.__file__, client, way], env=variables, capture_output=True, text=True, timeout=240
        )
    assert run.returncode == 0, run.stderr
    result = json.loads(run.stdout.splitlines()[-1])
    assert (result["cities"], result["strangers"]) == (["Oslo"], [])
    assert "17" in result["answer"]
