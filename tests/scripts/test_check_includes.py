import subprocess
import sys

import pytest
from programs import ROOT


def check(folder, files):
    for name, text in {"compat/client/client.h": "", **files}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    command = [sys.executable, ROOT / "scripts/lib/check_includes.py", *files]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert result.returncode == (1 if result.stderr else 0)
    return result.stderr


@pytest.mark.parametrize(
    ("file", "header", "message"),
    [
        ("include/sparch/a.h", '"base/file.h"', "a public header may use only"),
        ("include/sparch/a.h", '"sparch/v1/admin.grpc.pb.h"', "a public header may use only"),
        ("include/sparch/a.h", "<unistd.h>", "a public header may use only"),
        ("base/a.cc", '"kernels/half.h"', "base/ may not use kernels/"),
        ("sparse_arch/plan/a.cc", "<grpcpp/grpcpp.h>", "may not use gRPC or Prometheus"),
        ("sparse_arch/plan/a.cc", "<prometheus/counter.h>", "may not use gRPC or Prometheus"),
        ("sparse_arch/head/a.cc", '"sparse_arch/files/a.h"', "files comes after sparse_arch/head"),
        ("sparse_arch/model/a.cc", '"sparch/engine.h"', "pipeline comes after sparse_arch/model"),
        ("sparse_arch/loader/a.cc", '"sparse_arch/version.h"', "comes after sparse_arch/loader"),
        ("sparse_arch/new/a.cc", '"sparse_arch/plan/a.h"', "add the new folder"),
        ("client/a.cc", '"sparch/engine.h"', "client/ may not use sparse_arch/"),
        ("client/a.cc", '"server/server.h"', "client/ may not use server/"),
        ("client/a.cc", '"../server/server.h"', "from the repository's root"),
        ("server/a.cc", '"sparch/client.h"', "server/ may not use client/"),
        ("server/a.cc", '"tools/cli/a.h"', "server/ may not use tools/"),
        ("examples/a/a.cc", '"base/file.h"', "an example may use only"),
        ("tests/client/a.cc", '"client/client.h"', "exists only in compat/"),
    ],
)
def test_it_names_an_include_that_breaks_the_order(file, header, message, tmp_path):
    report = check(tmp_path, {file: f"#include <vector>\n#include {header}\n"})
    assert report.startswith(f"{file}:2: {header[1:-1]}: ")
    assert message in report


def test_it_accepts_includes_that_follow_the_order(tmp_path):
    files = {
        "include/sparch/a.h": '#include "absl/status/status.h"\n#include "sparch/v1/admin.pb.h"',
        "sparse_arch/executors/cuda/a.cc": '#include "sparse_arch/plan/a.h"',
        "sparse_arch/version.cc": '#include "sparse_arch/loader/a.h"',
        "tools/cli/a.cc": '#include "sparch/client.h"\n#include "sparch/engine.h"',
        "examples/a/a.cc": '#include <cstdio>\n#include "sparch/engine.h"',
        "tests/release/a.cc": '#include "client/client.h"',
    }
    assert check(tmp_path, files) == ""


def test_it_limits_the_number_of_public_headers(tmp_path):
    headers = {f"include/sparch/{number}.h": "" for number in range(15)}
    assert check(tmp_path, headers) == ""
    assert "16 headers" in check(tmp_path, headers | {"include/sparch/a.h": ""})
