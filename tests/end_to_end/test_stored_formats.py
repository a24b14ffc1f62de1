"""What an earlier release wrote still gives the same results. Never rewrite a fixture."""

import json
import shutil

import numpy as np
import pytest
import redis_cluster
from heads import needs_onnx_runtime
from programs import ROOT, serve, sparch
from stored_models import rows

FIXTURES = ROOT / "tests/fixtures/format-1"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())


def check(folder, case):
    sparch("verify", folder)
    with serve("--model", folder) as server:
        reply = server.predict(folder.name, EXPECTED["request"])
    assert reply.get("sequence") == EXPECTED[case]["sequence"]
    # Values are below 8, and a bag has at most three rows.
    np.testing.assert_allclose(
        reply["outputs"]["pair"], EXPECTED[case]["pair"], rtol=0, atol=2**-19
    )
    assert (
        rows(folder, "--part", "state", 2**40, table="items")[0]["state"] == EXPECTED[case]["state"]
    )


@pytest.mark.parametrize("case", ["updated", "ssd"])
def test_a_folder_opens(case):
    check(FIXTURES / case, case)


def test_a_table_in_redis_opens(tmp_path):
    folder = shutil.copytree(FIXTURES / "redis", tmp_path / "redis")
    with redis_cluster.cluster(masters=0) as cluster:
        for key, value in json.loads((FIXTURES / "redis-keys.json").read_text()).items():
            escaped = "".join(f"\\{byte}" for byte in bytes.fromhex(value))
            assert (
                cluster.nodes[0].call(
                    "eval", f"return redis.call('set', KEYS[1], '{escaped}')", 1, key
                )
                == "OK"
            )
        config = folder / "model.pbtxt"
        config.write_text(config.read_text().replace("127.0.0.1:6379", cluster.addresses))
        check(folder, "ssd")


@needs_onnx_runtime
@pytest.mark.parametrize(("updated", "scores"), [(False, [16.5, 25.25]), (True, [122.5, 44.25])])
def test_a_folder_with_a_head_opens(tmp_path, updated, scores):
    """Row i is [i, 1], and a score is (user * item) . [1, 1.5] + 1 + price, exact in fp32.

    The update makes row 4 of the items [20, 1], and brings a head whose weights are [2, 0.5].
    """
    folder = shutil.copytree(FIXTURES / "head", tmp_path / "head")
    if not updated:
        shutil.rmtree(folder / "updates")
    assert "score" in sparch("verify", folder)
    candidates = [{"item": 4, "price": 0.5}, {"item": 7, "price": 0.25}]
    with serve("--model", folder) as server:
        reply = server.predict("head", {"request": {"user": [1, 2]}, "candidates": candidates})
    assert reply["outputs"] == {"score": scores}
    assert reply["sequence"] == updated
