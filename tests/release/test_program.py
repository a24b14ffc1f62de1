"""A C++ program that was written against the release still builds against an installation."""

import json
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from programs import BIN, ROOT, serve, sparch
from safetensors.numpy import save_file

HERE = Path(__file__).parent
# "brings" has the 12 released headers, each with all that it included. "declares" has, for each of
# those, the types that it defined and its other names.
HEADERS = json.loads((HERE / "released/headers.json").read_text())
CONFIG = """format_version: 1
tables { name: "users" }
tables { name: "items" mutable: true }
tables { name: "tags" id_map { ids { tensor: "ids" } rows { tensor: "rows" } } }
collections { name: "u" request_only: true lookups { feature: "user" table: "users" } }
collections {
  name: "c"
  lookups { feature: "item" table: "items" }
  lookups { feature: "tag" table: "tags" position_weights { tensor: "positions" } }
}
groups { name: "pair" keys: ["user", "item"] }
"""


def call(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def setting(name):
    """Returns a CMake variable of the build tree under test."""
    found = re.search(rf"^{name}:\w+=(.*)", (BIN.parent / "CMakeCache.txt").read_text(), re.M)
    return found[1] if found else ""


def target_of(header):
    return header.removesuffix(".h").replace("/", "_")


def source_with_only(header):
    lines = [f'#include "{header}"']
    for included in HEADERS["brings"][header]:
        declared = HEADERS["declares"][included]
        lines += [f"static_assert(sizeof({name}) > 0);" for name in declared["types"].split()]
        lines += [f"using {name};" for name in declared["others"].split()]
    return "\n".join(lines) + "\n"


def check_builds(build, *targets):
    # With relative paths, ccache recognises the sources in another temporary folder.
    environment = os.environ | {"CCACHE_BASEDIR": str(build.parent)}
    call("ninja", "-C", build, "-j", "1", "-k", "0", *targets, env=environment)


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    home = tmp_path_factory.mktemp("release")
    call("cmake", "--install", BIN.parent, "--prefix", home / "installed")
    (home / "build/alone").mkdir(parents=True)
    for header in HEADERS["brings"]:
        (home / f"build/alone/{target_of(header)}.cc").write_text(source_with_only(header))
    variables = {
        "CMAKE_PREFIX_PATH": home / "installed",
        "CMAKE_CXX_COMPILER": setting("CMAKE_CXX_COMPILER"),
        "CMAKE_CXX_COMPILER_LAUNCHER": setting("CMAKE_CXX_COMPILER_LAUNCHER"),
        "CMAKE_CXX_FLAGS": "-DNDEBUG",
        "SANITIZE": setting("SPARCH_SANITIZE"),
    }
    if nvcc := setting("SPARCH_NVCC").removesuffix("SPARCH_NVCC-NOTFOUND"):
        variables["CUDAToolkit_ROOT"] = Path(nvcc).resolve().parents[1]
    flags = [f"-D{name}={value}" for name, value in variables.items()]
    call("cmake", "-G", "Ninja", "-S", HERE / "program", "-B", home / "build", *flags)
    return home / "build"


def write_model(folder):
    """Row i of every table is [i, 1]."""
    folder.mkdir()
    (folder / "model.pbtxt").write_text(CONFIG)
    rows = np.array([[i, 1] for i in range(10)], np.float32)
    vectors = {"ids": np.array([300, 500]), "rows": np.array([0, 1]), "positions": rows[1]}
    tables = dict.fromkeys(["users", "items", "tags"], rows)
    save_file(tables | vectors, folder / "tables.safetensors")
    return folder


# This is one test so that parallel workers do not each build the project.
def test_the_released_headers_still_work(build, subtests, tmp_path):
    with subtests.test("each header alone brings in the names that it did"):
        check_builds(build, *map(target_of, HEADERS["brings"]))
    check_builds(build, "program")
    model = write_model(tmp_path / "model")
    with subtests.test("client"), serve("--model", model) as server:
        assert call(build / "program", "client", server.target) == "passed\n"
    with subtests.test("engine"):
        assert call(build / "program", "engine", model) == "passed\n"
    with subtests.test("head"):
        if "no ONNX Runtime" in sparch("--version"):
            pytest.skip("this build has no ONNX Runtime")
        assert call(build / "program", "head", ROOT / "tests/fixtures/format-1/head") == "passed\n"
