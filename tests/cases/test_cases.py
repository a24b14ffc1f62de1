"""Runs the cases of cases.toml against the engine, through `sparch`, and against the exporter."""

import importlib
import json
import tomllib
from pathlib import Path

import numpy as np
import pytest
from programs import health, run, serve
from programs import sparch as tool
from safetensors.numpy import save_file
from stored_models import rows

import sparch

CASES = tomllib.loads(Path(__file__).with_name("cases.toml").read_text(encoding="utf-8"))
TENSORS = {
    "t": np.ones((10, 4), np.float32),
    "wide": np.ones((1, 16384), np.float32),
    "packed": np.zeros((10, 8), np.uint8),
    "positions": np.ones(4, np.float32),
    "ids": np.array([300, 500]),
    "rows": np.array([0, 1]),
}


class Refused(Exception):
    pass


class Engine:
    def call(self, *arguments):
        result = run("sparch", *arguments)
        if result.returncode == 1:
            # The folder's path has the name of the case in it, which must not match its words.
            raise Refused(result.stderr.replace(str(arguments[1]), "DIR"))
        assert result.returncode == 0, result.stderr
        return result.stdout

    def accept(self, folder):
        try:
            with serve("--model", folder) as server:
                assert health(server.target, "") == ["SERVING"]
        except AssertionError as error:
            raise Refused(str(error).replace(str(folder), "DIR")) from None

    def fingerprint(self, folder):
        return json.loads(self.call("inspect", folder, "--json"))["fingerprint"]

    def quantize(self, folder, row_format):
        self.call("quantize", folder, folder.with_name("copy"), "--format", row_format)
        return folder.with_name("copy")

    def copy(self, folder):
        self.call("snapshot", folder, folder.with_name("copy"))
        return folder.with_name("copy")

    def decode(self, folder, case):
        return rows(folder, 0)[0]["weights"]


class Python:
    def copy(self, folder, **options):
        paths = folder / "tables.safetensors", folder / "model.pbtxt", folder.with_name("copy")
        try:
            return sparch.export_checkpoint(*paths, **options).path
        except sparch.ExportError as error:
            raise Refused(str(error).replace(str(folder), "DIR")) from None

    def accept(self, folder):
        tool("verify", self.copy(folder))

    def fingerprint(self, folder):
        torch, safetensors = map(importlib.import_module, ["torch", "safetensors"])
        old, new = ({"t": torch.full((10, 4), value)} for value in (1.0, 2.0))
        update = sparch.update_from_checkpoints(folder, old, new, folder.with_name("update")).path
        with safetensors.safe_open(update, "numpy") as file:
            return file.metadata()["sparch.base"]

    def quantize(self, folder, row_format):
        return self.copy(folder, quantize=row_format)

    def decode(self, folder, case):
        torch, formats = map(importlib.import_module, ["torch", "sparch._export.formats"])
        packed = torch.tensor([list(bytes.fromhex(case["bytes"]))], dtype=torch.uint8)
        return formats.decode(packed, case["format"].upper(), len(case["values"]))[0][0].tolist()


@pytest.fixture(params=["engine", "python"])
def side(request):
    if request.param == "engine":
        return Engine()
    pytest.importorskip("torch")
    return Python()


def each(kind):
    return pytest.mark.parametrize("case", CASES[kind].values(), ids=CASES[kind].keys())


def write_model(tmp_path, case, **tensors):
    table, lookup = case.get("table", ""), case.get("lookup", "")
    lines = [
        "# Ein Modell für Tests.",
        f"tables {{ name: 't' {table} }}",
        f"collections {{ name: 'c' lookups {{ feature: 'f' table: 't' {lookup} }} }}",
        case.get("more", ""),
        f"format_version: {case.get('version', 1)}",
    ]
    text = case.get("start", "") + "".join(line + case.get("newline", "\n") for line in lines)
    piece, count = case.get("repeat", ["", 0])
    repeated = "".join(piece.replace("NUMBER", str(number)) for number in range(count))
    folder = tmp_path / "model"
    folder.mkdir()
    config = text.replace("REPEATED", repeated).encode().ljust(case.get("size", 0), b"#")
    (folder / "model.pbtxt").write_bytes(config)
    save_file(TENSORS | tensors, folder / "tables.safetensors")
    return folder


@each("configs")
def test_config(side, case, tmp_path):
    folder = write_model(tmp_path, case)
    if "refused" in case:
        with pytest.raises(Refused, match=case["refused"]):
            side.accept(folder)
    else:
        side.accept(folder)


@each("fingerprints")
def test_fingerprint(side, case, tmp_path):
    folder = write_model(tmp_path, case | {"table": "mutable: true"})
    assert side.fingerprint(folder) == case["fingerprint"]


@each("checksums")
def test_checksum(side, case, tmp_path):
    table = np.arange(np.prod(case["shape"]), dtype=np.float32).reshape(case["shape"])
    copy = side.copy(write_model(tmp_path, {"table": "mutable: true"}, t=table))
    assert f'checksum: "{case["checksum"]}"' in (copy / "model.pbtxt").read_text()


@each("rows")
def test_packed_row(side, case, tmp_path):
    folder = write_model(tmp_path, {}, t=np.array([case["values"]], np.float32))
    if "bytes" not in case:
        with pytest.raises(Refused, match="row 0"):
            side.quantize(folder, case["format"])
        return
    copy = side.quantize(folder, case["format"])
    assert rows(copy, "--hex", 0)[0]["weights"] == case["bytes"]
    # `sparch rows` prints the shortest decimal that gives the same fp32 value.
    assert np.float32(side.decode(copy, case)).tolist() == case["decoded"]
