"""The files in deploy/, against a server."""

import json
import re
from pathlib import Path

import httpx
import yaml

from tests.server_process import MINILM, TIMEOUT_S, free_port, run_server

DEPLOY = Path(__file__).parent.parent / "deploy"


def test_the_manifest_and_the_dashboard_fit_the_server(tmp_path, tiny):
    settings, pods, *_ = yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())
    [container], port = pods["spec"]["template"]["spec"]["containers"], free_port()
    config = settings["data"]["headway.toml"].replace(MINILM, str(tiny)).replace("9000", str(port))
    keys = {f"{name}_KEY": f"{name}-secret" for name in ("ADMIN", "SEARCH", "INGEST")}
    with run_server(tmp_path, config=config, env=keys | {"HF_HUB_OFFLINE": "1"}) as server:
        for kind in ("startup", "liveness", "readiness"):
            assert server.http.get(container[f"{kind}Probe"]["httpGet"]["path"]).is_success
        server.http.headers["authorization"] = "Bearer SEARCH-secret"
        statuses = [server.http.post("/embed", json={"inputs": t}).status_code for t in ("a", "")]
        assert statuses == [200, 400]
        metrics = httpx.get(f"http://127.0.0.1:{port}/metrics", timeout=TIMEOUT_S).text
    for panel in json.loads((DEPLOY / "grafana.json").read_text())["panels"]:
        query = panel["targets"][0]["expr"]
        name = re.search(r"headway_\w+", query)[0]
        assert f"# TYPE {name.removesuffix('_bucket')} " in metrics
        sample = re.search(rf"^{name}{{.*", metrics, re.M)
        labels = re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query)))
        assert name == "headway_kv_cache_use" or all(f'{each}="' in sample[0] for each in labels)
