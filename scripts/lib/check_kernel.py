"""Reads what nvcc makes of the kernel. Each check is also shown to fail on a spoiled kernel."""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FORMATS = 7
ROWS_IN_FLIGHT = 4
WIDE_LOAD = re.compile(r"ld\.global\.nc\.(?:v4\.[ubf]32|v2\.[ubf]64)")


def packaged_architectures() -> list[str]:
    presets = json.loads((ROOT / "CMakePresets.json").read_text())["configurePresets"]
    package = next(preset for preset in presets if preset["name"] == "all-gpus")
    return re.findall(r"\d+", package["cacheVariables"]["CMAKE_CUDA_ARCHITECTURES"])


def loops(ptx: str) -> list[str]:
    """The text of each outermost loop: a set of blocks that can all reach one another."""
    parts = re.split(r"^(\$L\w+):", ptx, flags=re.M)
    names, bodies = ["entry", *parts[1::2]], parts[0::2]
    successors = {}
    for index, (name, body) in enumerate(zip(names, bodies, strict=True)):
        successors[name] = set(re.findall(r"\$L\w+", body))
        if not re.search(r"^\s*(bra(\.uni)?\s|brx\.|ret;)", body, flags=re.M):
            successors[name].update(names[index + 1 : index + 2])

    def reachable(start: str) -> set[str]:
        seen: set[str] = set()
        frontier = successors[start]
        while frontier:
            seen |= frontier
            frontier = {after for name in frontier for after in successors[name]} - seen
        return seen

    reach = {name: reachable(name) for name in names}
    cycles = {frozenset(other for other in reach[name] if name in reach[other]) for name in names}
    text = dict(zip(names, bodies, strict=True))
    return ["".join(text[name] for name in cycle) for cycle in cycles if cycle]


def has_wide_loads(ptx: str) -> bool:
    """Whether every format's loop, known by its multiply-adds, loads all its rows 128 bits wide."""
    main_loops = [loop for loop in loops(ptx) if loop.count("fma.rn.f32") >= 4 * ROWS_IN_FLIGHT]
    return len(main_loops) == FORMATS and all(
        len(WIDE_LOAD.findall(loop)) >= ROWS_IN_FLIGHT for loop in main_loops
    )


def assemble(nvcc: list[str], ptx: Path) -> tuple[int, int]:
    """Registers a thread, and bytes of local memory, which spills and indexed arrays both use."""
    command = [*nvcc, "-cubin", "-Xptxas=-v", str(ptx), "-o", str(ptx.with_suffix(".cubin"))]
    report = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    (registers,) = re.findall(r"Used (\d+) registers", report)
    local = re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", report)
    return int(registers), sum(map(int, local))


def check(compiler: str, architecture: str, file: Path) -> list[str]:
    nvcc = [compiler, f"-arch=sm_{architecture}"]
    flags = ["-std=c++17", "--expt-relaxed-constexpr", "-Werror=all-warnings"]
    flags += [f"-I{ROOT}", f"-I{ROOT}/include"]
    subprocess.run([*nvcc, *flags, "-ptx", ROOT / "kernels/cuda/pool.cu", "-o", file], check=True)
    ptx = file.read_text()
    registers, local_bytes = assemble(nvcc, file)
    print(f"sm_{architecture}: {registers} registers, {local_bytes} bytes of local memory")
    file.write_text(re.sub(r"\.minnctapersm \d+", ".maxnreg 32", re.sub(r"\.maxntid.*", "", ptx)))
    findings = {
        "it spills": local_bytes > 0,
        "a main loop lacks 128-bit loads": not has_wide_loads(ptx),
        "the check misses a spill": assemble(nvcc, file)[1] == 0,
        "the check misses a narrow load": has_wide_loads(WIDE_LOAD.sub("ld.global", ptx, count=1)),
    }
    return [f"sm_{architecture}: {finding}" for finding, found in findings.items() if found]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        failures = [
            failure
            for architecture in packaged_architectures()
            for failure in check(sys.argv[1], architecture, Path(scratch, "pool.ptx"))
        ]
    sys.exit("\n".join(failures) or 0)
