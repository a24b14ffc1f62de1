"""The chart's script that publishes what a copying tool has fetched."""

import shutil
import subprocess

import mutable_models
import pytest
from loopback import wait_until
from programs import ROOT, serve

SCRIPT = ROOT / "deploy/helm/sparch/files/sync.sh"
COPY = 'cp -Rpu ../../../bucket/. "$MIRROR"'


@pytest.fixture
def bucket(tmp_path):
    mutable_models.write_model(tmp_path / "bucket/live/1", 1)
    return tmp_path / "bucket"


@pytest.fixture
def models(tmp_path, bucket):
    (tmp_path / "models").mkdir()
    assert sync(tmp_path / "models").returncode == 0
    return tmp_path / "models"


def sync(models, command=COPY):
    return subprocess.run(
        ["sh", SCRIPT, models, "0", command], capture_output=True, text=True, check=False
    )


def versions(models):
    return sorted(folder.name for folder in models.glob("live/*"))


def test_a_server_follows_updates_versions_and_a_roll_back(bucket, models):
    # It fails once, and the sidecar must go on.
    command = f"[ -e ../tried ] || {{ touch ../tried; exit 1; }}; {COPY}"
    command += "; [ -e ../../../bucket/live/2 ] || rm -rf live/2"
    with (
        serve("--model-repository", models, "--poll-interval", 0.1) as server,
        subprocess.Popen(["sh", SCRIPT, models, "0.1", command]) as sidecar,
    ):

        def serves(version, value):
            reply = server.predict("live", {"candidates": [{"f": 0}]})
            return (reply["version"], reply["outputs"]["out"][0][0]) == (version, value)

        try:
            wait_until(lambda: serves(1, 1))
            for value in range(2, 14):
                mutable_models.publish(bucket / "live/1", mutable_models.filling([0], value))
            wait_until(lambda: serves(1, 13))
            mutable_models.write_model(bucket / "live/.2", 20).rename(bucket / "live/2")
            wait_until(lambda: serves(2, 20))
            shutil.rmtree(bucket / "live/2")
            wait_until(lambda: serves(1, 13))
        finally:
            sidecar.terminate()
    assert sidecar.returncode == 0


def test_nothing_of_a_failed_copy_is_published(bucket, models):
    mutable_models.write_model(bucket / "live/2")
    assert sync(models, f"{COPY}; false; true").returncode != 0
    assert versions(models) == ["1"]
    assert sync(models).returncode == 0
    assert versions(models) == ["1", "2"]


def test_a_version_waits_for_its_config(bucket, models):
    (mutable_models.write_model(bucket / "live/2") / "model.pbtxt").unlink()
    assert sync(models).returncode == 0
    assert versions(models) == ["1"]


def test_an_empty_mirror_removes_nothing(models):
    result = sync(models, "rm -r live")
    assert result.returncode != 0
    assert "left no <model>/<version>/model.pbtxt" in result.stderr
    assert versions(models) == ["1"]
