import json
import re
import socket
import subprocess
import urllib.parse

import pytest
from loopback import wait_until
from programs import documented_request, get, serve

import sparch

HOSTILE = 'x"\n2026-01-01 error forged\x1b[2J é\\'


def fail_once(server):
    with sparch.Client(server.target) as client, pytest.raises(sparch.NotFound):
        client.predict(HOSTILE, None, {"item": [1]})


def test_promtool_is_content_and_prometheus_can_query(model, tmp_path):
    with serve("--model", model, metrics="127.0.0.1:0") as server:
        server.predict("ranker", documented_request())
        fail_once(server)
        text = get(server.metrics_url)
        check = subprocess.run(
            ["promtool", "check", "metrics"],
            input=text,
            capture_output=True,
            text=True,
            check=False,
        )
        assert (check.returncode, check.stdout + check.stderr) == (0, "")
        assert "forged" not in text

        scrape = {
            "job_name": "sparch",
            "static_configs": [{"targets": [urllib.parse.urlsplit(server.metrics_url).netloc]}],
        }
        config = {"global": {"scrape_interval": "200ms"}, "scrape_configs": [scrape]}
        (tmp_path / "prometheus.yml").write_text(json.dumps(config))
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        flags = (
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
            f"--web.listen-address={address}",
        )

        def query(expression):
            try:
                reply = get(f"http://{address}/api/v1/query?query={urllib.parse.quote(expression)}")
            except OSError:
                return None
            return [float(each["value"][1]) for each in json.loads(reply)["data"]["result"]]

        with subprocess.Popen(
            ["prometheus", *flags], cwd=tmp_path, stderr=subprocess.DEVNULL
        ) as prometheus:
            try:
                wait_until(lambda: query("sparch_ready") == [1])
                for expression, value in {
                    'sparch_requests_total{model="ranker",code="OK"}': 1,
                    'sparch_requests_total{model="",code="NOT_FOUND"}': 1,
                    # Four ids of the user's, for each of two more candidates.
                    "sparch_saved_lookups_total": 8,
                    "sparch_queue_duration_seconds_count": 1,
                    "sparch_lookup_duration_seconds_count": 1,
                    "histogram_quantile(1, sparch_request_candidates_bucket)": 4,
                    'sparch_feature_empty_bags_total{feature="item"}': 1,
                    'sparch_model_state{state="ready",version="1"}': 1,
                    "sum(sparch_queue_depth)": 0,
                    "sparch_model_memory_bytes - on() sparch_table_bytes": 0,
                }.items():
                    assert query(expression) == [value], expression
            finally:
                prometheus.terminate()


def test_a_clients_text_is_one_field_of_a_json_line(model):
    with serve("--model", model, "--log-format", "json") as server:
        fail_once(server)
    lines = [json.loads(line) for line in server.log.splitlines()]
    (failure,) = (line for line in lines if line["level"] == "warning")
    assert (failure["model"], failure["code"]) == (HOSTILE, "NOT_FOUND")


def test_a_clients_text_is_one_field_of_a_text_line(model):
    with serve("--model", model) as server:
        fail_once(server)
    (line,) = (line for line in server.log.splitlines() if "forged" in line)
    assert "\x1b" not in line
    assert json.loads(re.search(r' model=(".*") peer=', line)[1]) == HOSTILE
