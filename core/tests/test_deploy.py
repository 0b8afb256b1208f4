"""The files in deploy/ agree with the command line, the routes and each other."""

import json
import re
import tomllib
from pathlib import Path

import pytest
import yaml
from fastapi.testclient import TestClient

from engine.cli import _parse, serve
from engine.server.app import create_app
from engine.server.state import ServerState

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "deploy/Dockerfile").read_text()
DEPLOYMENT, *_ = yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text())
POD = DEPLOYMENT["spec"]["template"]
(CONTAINER,) = POD["spec"]["containers"]


def instruction(name):
    return re.findall(rf"^{name} (.*)", DOCKERFILE, re.MULTILINE)


@pytest.fixture
def server(monkeypatch):
    assert "VLLM_API_KEY" in [variable["name"] for variable in CONTAINER["env"]]
    monkeypatch.setenv("VLLM_API_KEY", "key")
    return serve.settings_of(_parse(CONTAINER["args"]))[1]


def test_the_pod_listens_where_it_says_and_has_time_to_drain(server):
    (port,) = CONTAINER["ports"]
    assert (server.host, server.port) == ("0.0.0.0", port["containerPort"])
    assert instruction("EXPOSE") == [str(server.port)]
    delay = int(CONTAINER["lifecycle"]["preStop"]["exec"]["command"][1])
    assert POD["spec"]["terminationGracePeriodSeconds"] > delay + server.shutdown_timeout + 5


def test_probes_and_the_scraper_need_no_key(server):
    client = TestClient(create_app(server, ServerState()))
    assert client.get("/v1/models").status_code == 401
    probes = [CONTAINER[f"{kind}Probe"] for kind in ("startup", "readiness", "liveness")]
    scraped = POD["metadata"]["annotations"]["prometheus.io/path"]
    for path in (scraped, *(probe["httpGet"]["path"] for probe in probes)):
        assert client.get(path).status_code == 503  # No model is loaded. A wrong path gives 401.


def test_the_image_has_what_the_pod_runs():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    copied = [path for line in instruction("COPY") for path in line.split()[:-1]]
    assert {project["readme"], *project["license-files"]} <= set(copied)
    plugins = re.findall(r"\./plugins/[\w-]+", DOCKERFILE)
    assert all((ROOT / path).exists() for path in [*copied, *plugins])
    assert f"./plugins/engine-{_parse(CONTAINER['args']).platform}" in plugins
    assert json.loads(*instruction("ENTRYPOINT")) == list(project["scripts"])
    assert _parse(json.loads(*instruction("CMD"))).command == "doctor"
    assert instruction("USER") == [str(POD["spec"]["securityContext"]["runAsUser"])]
