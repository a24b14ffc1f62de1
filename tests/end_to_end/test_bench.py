import json

import pytest
from programs import documented_request, run, serve, sparch


@pytest.fixture(scope="module")
def counted(model):
    with serve("--model", model, "--device", "cpu", metrics="127.0.0.1:0") as server:
        yield server


def bench(server, *flags):
    return ["bench", "--target", server.target, "--model", "ranker", "--seconds", 0.3, *flags]


def test_made_up_requests_are_valid_and_all_counted(counted):
    series = 'sparch_request_candidates_sum{model="ranker"}'
    before = counted.metrics()[series]
    report = sparch(*bench(counted, "--candidates", 5, "--concurrency", 3, "--json"))
    (only,) = json.loads(report)["runs"]
    assert (only["errors"], only["offered_rate"]) == ({}, None)
    # One more was sent first, as a check.
    assert counted.metrics()[series] - before == 5 * (only["succeeded"] + 1)


def test_a_file_is_replayed_and_errors_are_counted_by_code(counted, tmp_path):
    path, good = tmp_path / "requests.jsonl", json.dumps(documented_request())
    path.write_text(good + '\r\n\r\n{"request": {}}\r\n')
    (only,) = json.loads(sparch(*bench(counted, "--requests", path, "--rate", 200, "--json")))[
        "runs"
    ]
    assert only["succeeded"] - only["errors"]["INVALID_ARGUMENT"] in (0, 1)

    path.write_text(json.dumps(documented_request(), indent=1))
    assert "none" in sparch(*bench(counted, "--requests", path))
    path.write_text(good + "\n{oops}")
    assert "requests.jsonl: line 2" in run("sparch", *bench(counted, "--requests", path)).stderr


def test_the_search_keeps_only_rates_within_the_bound(counted):
    def search(bound):
        return json.loads(sparch(*bench(counted, "--candidates", 1, "--p99", bound, "--json")))

    loose = search(60_000)
    clean = [each["offered_rate"] for each in loose["runs"][1:] if not each["errors"]]
    assert loose["highest_rate"] == max(clean)
    assert search(0.001)["highest_rate"] == 0
