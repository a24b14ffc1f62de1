import os
import shutil
import subprocess
import sys

import pytest
from programs import ROOT, serve

PROGRAM = """
import sys
sys.modules["torch"] = None  # importing it now fails
import sparch
assert sparch.__file__.startswith(sys.argv[2]), sparch.__file__
user = {"history": [], "interests": []}
print(sparch.Client(sys.argv[1]).predict("ranker", user, {"item": [4]})["pair"][0, 2])
"""


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_it_installs_elsewhere_and_works_without_pytorch(origin, model, tmp_path):
    def run(*command, **environment):
        env = {**os.environ, "PYTHONPATH": "", **environment}
        result = subprocess.run(
            command, cwd=tmp_path, env=env, capture_output=True, text=True, check=False
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    repository, site = tmp_path / "repository", tmp_path / "site"
    shutil.copytree(
        ROOT / "client/python",
        repository / "client/python",
        ignore=shutil.ignore_patterns("build", "*.egg-info"),
    )
    pip, offline = (
        [sys.executable, "-m", "pip"],
        ["--no-deps", "--no-index", "--no-build-isolation"],
    )
    if origin == "wheel":
        run(*pip, "wheel", *offline, repository / "client/python")
        (package,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@localhost"]
        for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
            run(*git, *step)
        package = f"git+file://{repository}#subdirectory=client/python"
    run(*pip, "install", *offline, "--target", site, package)
    shutil.rmtree(repository)

    assert (site / "sparch/py.typed").exists()
    assert "checkpoint" in run(site / "bin/sparch-export", "--help", PYTHONPATH=site)
    with serve("--model", model) as server:
        assert run(sys.executable, "-c", PROGRAM, server.target, site, PYTHONPATH=site) == "5.0\n"
