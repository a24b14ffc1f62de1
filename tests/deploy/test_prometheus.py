"""The alerts and the dashboard, on a real Prometheus that scrapes a real server."""

import contextlib
import json
import math
import re
import socket
import subprocess
import time
import urllib.parse
from concurrent.futures import ThreadPoolExecutor

import mutable_models
import pytest
import stored_models
from loopback import wait_until
from programs import ROOT, get, serve
from programs import sparch as cli

import sparch

RULES = ROOT / "deploy/prometheus/alerts.yaml"
RULE_TESTS = ROOT / "tests/deploy/alerts_test.yaml"
ALERTS = re.findall(r"- alert: (\w+)", RULES.read_text())
DASHBOARD = json.loads((ROOT / "deploy/grafana/dashboard.json").read_text())


def promtool(*arguments):
    result = subprocess.run(["promtool", *arguments], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_configuration_and_its_rules_are_valid():
    promtool("check", "config", ROOT / "deploy/prometheus/prometheus.yml")


def test_every_alert_passes_a_unit_test_and_is_documented():
    promtool("test", "rules", RULE_TESTS)
    assert set(re.findall(r"- alertname: (\w+)", RULE_TESTS.read_text())) == set(ALERTS)
    assert re.findall(r"`(Sparch\w+)` \|", (ROOT / "docs/deploy.md").read_text()) == ALERTS


class Prometheus:
    def __init__(self, address):
        self.address = address

    def api(self, path, **parameters):
        url = f"http://{self.address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        return json.loads(get(url))["data"]

    def has_data(self, query):
        results = self.api("query", query=query)["result"]
        return any(math.isfinite(float(each["value"][1])) for each in results)

    def wait_for_a_new_scrape(self):
        query = f"timestamp(sparch_ready) > {time.time()}"

        def has_come():
            with contextlib.suppress(OSError):
                return self.has_data(query)

        wait_until(has_come)


@contextlib.contextmanager
def scrape(server, folder):
    target = urllib.parse.urlsplit(server.metrics_url).netloc
    config = {
        "global": {"scrape_interval": "500ms"},
        "rule_files": [str(RULES)],
        "scrape_configs": [{"job_name": "sparch", "static_configs": [{"targets": [target]}]}],
    }
    (folder / "prometheus.yml").write_text(json.dumps(config))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    flags = "--config.file=prometheus.yml", f"--web.listen-address={address}"
    with subprocess.Popen(["prometheus", *flags], cwd=folder, stderr=subprocess.DEVNULL) as process:
        try:
            yield Prometheus(address)
        finally:
            process.terminate()


def write_repository(folder):
    models = folder / "models"
    source = stored_models.write_model(folder / "source", "out_of_range: SKIP cache_bytes: 65536")
    for name in ("stored", "damaged"):
        (models / name).mkdir(parents=True)
        cli("import", source, models / name / "1", "--table", "t")
    with next(models.glob("damaged/1/ssd-*/*.sst")).open("r+b") as file:
        file.write(b"\xff" * 64)

    live = mutable_models.write_model(models / "live/1")
    for value in (1, 2, 3):
        mutable_models.publish(live, mutable_models.filling([0], value))
    (live / "updates/2.safetensors").unlink()
    (mutable_models.write_model(models / "live/2") / "tables.safetensors").write_bytes(b"")
    return models


def send_traffic(client):
    def call(model, candidates):
        with contextlib.suppress(sparch.Error):
            client.predict(model, None, candidates)

    for _ in range(3):
        call("stored", {"f": [1, 2, [], 5000], "g": [0] * 4, "unknown": [0] * 4})
    call("damaged", {"f": [0], "g": [0]})
    call("live", {"f": [-1]})
    call("missing", {"f": [0]})
    with ThreadPoolExecutor(8) as callers:
        list(callers.map(call, ["live"] * 32, [{"f": [[0] * 50_000]}] * 32))


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prometheus")
    flags = "--model-repository", write_repository(folder), "--threads", 1, "--no-verify-ssd"
    with (
        serve(*flags, "--max-queued-requests", 2, metrics="127.0.0.1:0") as server,
        scrape(server, folder) as prometheus,
        sparch.Client(server.target, retries=0) as client,
    ):

        def overloaded():
            send_traffic(client)
            return any("RESOURCE_EXHAUSTED" in series for series in server.metrics())

        wait_until(lambda: server.metrics()["sparch_ready"])
        wait_until(overloaded)
        # A rate needs two scrapes that have its series, with traffic between them.
        prometheus.wait_for_a_new_scrape()
        send_traffic(client)
        prometheus.wait_for_a_new_scrape()
        yield prometheus


@pytest.mark.parametrize("panel", DASHBOARD["panels"], ids=lambda panel: panel["title"])
def test_every_query_of_the_dashboard_has_data(prometheus, panel):
    for target in panel["targets"]:
        query = re.sub(r"\$(instance|model)", ".*", target["expr"])
        query = query.replace("$__rate_interval", "5m")
        assert prometheus.has_data(query), query
        series = prometheus.api("query", query=query)["result"]
        for label in re.findall(r"{{(\w+)}}", target["legendFormat"]):
            assert any(label in each["metric"] for each in series), label


def test_the_dashboards_variables_have_values(prometheus):
    for variable in DASHBOARD["templating"]["list"]:
        if variable["type"] == "query":
            metric, label = re.fullmatch(
                r"label_values\((\w+), (\w+)\)", variable["query"]
            ).groups()
            assert prometheus.api(f"label/{label}/values", **{"match[]": metric})


@pytest.mark.parametrize("alert", ALERTS)
def test_every_selector_of_an_alert_has_data(prometheus, alert):
    (group,) = prometheus.api("rules")["groups"]
    (query,) = (rule["query"] for rule in group["rules"] if rule["name"] == alert)
    selectors = re.findall(r"\b(?:up|sparch_\w+)\b(?:{.*?})?", query)
    assert selectors
    for selector in selectors:
        assert prometheus.has_data(selector), selector


def test_a_misspelt_query_has_none(prometheus):
    assert not prometheus.has_data('sparch_requests_total{code="ResourceExhausted"}')
