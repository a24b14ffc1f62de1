"""The built programs, run as a user would."""

import contextlib
import json
import os
import re
import subprocess
import urllib.request
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(os.environ.get("SPARCH_BIN", ROOT / "build/release/bin"))


def run(program, *arguments, stdin=None):
    return subprocess.run(
        [BIN / program, *map(str, arguments)],
        input=stdin,
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )


def sparch(*arguments, stdin=None):
    result = run("sparch", *arguments, stdin=stdin)
    assert result.returncode == 0, result.stderr
    return result.stdout


class Server:
    def __init__(self, process):
        self.process = process
        self.log = ""
        while "serving gRPC" not in self.log:
            line = process.stderr.readline()
            assert line, self.log
            self.log += line
        self.target = re.search(r"serving gRPC on (.*)", self.log)[1]

    def predict(self, model, request, *flags):
        arguments = ["predict", "--target", self.target, "--model", model, *flags, "-"]
        return json.loads(sparch(*arguments, stdin=json.dumps(request)))

    def metrics(self):
        url = re.search(r"serving metrics on (.*)", self.log)[1]
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as reply:
            lines = reply.read().decode().splitlines()
        pairs = (line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
        return {series: float(value) for series, value in pairs}


@contextlib.contextmanager
def serve(*flags, metrics="off", program="sparch-server"):
    command = [BIN / program, "--listen", "127.0.0.1:0", "--metrics-listen", metrics]
    with subprocess.Popen([*command, *flags], stderr=subprocess.PIPE, text=True) as process:
        try:
            yield Server(process)
        finally:
            process.terminate()
            rest = process.communicate(timeout=60)[1]
    assert process.returncode == 0, rest


def write_documented_model(folder):
    """The example of docs/model-format.md, where row i of each table holds i + 1."""
    page = (ROOT / "docs/model-format.md").read_text()
    folder.mkdir()
    (folder / "model.pbtxt").write_text(re.search(r"```textproto\n(.*?)```", page, re.S)[1])
    counts = np.arange(1, 21)[:, None]
    header = np.hstack([np.ones_like(counts), counts - 1]).astype(np.float16).view(np.uint8)
    tensors = {
        "embedding_bags.items.weight": np.repeat(counts, 2, axis=1).astype(np.float32),
        "topics": np.hstack([header, np.full((20, 16), 0x11, np.uint8)]),
    }
    save_file(tensors, folder / "tables.safetensors")
    return folder


def documented_request():
    page = (ROOT / "docs/api.md").read_text()
    return json.loads(re.search(r"```json\n(.*?)```", page, re.S)[1])
