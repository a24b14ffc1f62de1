"""Runs clang-tidy on every unit of a finished Ninja build, skipping those that passed before.

A pass is remembered by the content of all that the unit includes, not by paths or times.
"""

import functools
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

# Older ones walk the system's headers too, which takes three times as long.
TIDY = "clang-tidy-22"
ROOT = Path(__file__).resolve().parents[2]
CONFIG = ROOT / ".clang-tidy"
# The compiler, its input and output, and GCC's precompiled header, which Clang cannot read.
UNWANTED_ARGUMENTS = re.compile(r"^\S+| -[co] \S+| -include \S+cmake_pch\.hxx")


@dataclass
class Unit:
    sources: list[Path]
    flags: str
    includes: list[Path]


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


@functools.cache
def digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def includes_by_source(build: Path) -> dict[Path, list[Path]]:
    resolve = functools.cache(lambda name: (build / name).resolve())
    includes = {}
    for record in output_of("ninja", "-C", build, "-t", "deps").split("\n\n"):
        paths = [resolve(line.strip()) for line in record.splitlines()[1:]]
        if paths:
            includes[paths[0]] = paths
    return includes


def find_units(build: Path) -> list[Unit]:
    """Returns the units that are not generated code, with each source in only one of them."""
    includes = includes_by_source(build)
    units = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        file = Path(entry["file"]).resolve()
        if file.parent.suffix == ".unity":
            sources = [ROOT / name for name in re.findall(r'"(.*)"', file.read_text())]
        elif file.suffix == ".cc" and build not in file.parents:
            sources = [file]
        else:
            continue
        flags = UNWANTED_ARGUMENTS.sub("", entry["command"])
        own = [path for path in includes[file] if not re.search(r"\.unity/|cmake_pch", str(path))]
        units[tuple(sources)] = Unit(sources, flags, own)
    return list(units.values())


def tidy(unit: Unit) -> str | None:
    """Returns the findings, if there are any."""
    # Some checks look only at the main file, so the sources are copied into it, not included.
    lines = [
        (f"{source}:{number}:", line)
        for source in unit.sources
        for number, line in enumerate(source.read_text().split("\n"), 1)
    ]
    with tempfile.TemporaryDirectory() as folder:
        main_file = unit.sources[0]
        if len(unit.sources) > 1:
            main_file = Path(folder, "unit.cc")
            main_file.write_text("\n".join(line for _, line in lines))
        command = [TIDY, "--quiet", f"--config-file={CONFIG}", str(main_file), "--"]
        result = subprocess.run(
            [*command, *shlex.split(unit.flags)], check=False, capture_output=True, text=True
        )
    if result.returncode == 0:
        return None
    place = re.compile(rf"{re.escape(str(main_file))}:(\d+):")
    return place.sub(lambda found: lines[int(found[1]) - 1][0], result.stdout or result.stderr)


def main(build: Path, passed: Path) -> int:
    passed.mkdir(parents=True, exist_ok=True)
    version = output_of(TIDY, "--version").splitlines()[0]

    def check(unit: Unit) -> bool:
        facts = [version, unit.flags.replace(str(ROOT), ""), *map(digest, [CONFIG, *unit.includes])]
        stamp = passed / hashlib.sha256("\n".join(facts).encode()).hexdigest()
        if not stamp.exists():
            if (findings := tidy(unit)) is not None:
                print(findings, flush=True)
                return False
            stamp.touch()
        return True

    # The largest go first, so that the cores finish together.
    units = sorted(find_units(build), key=lambda unit: -len(unit.sources))
    jobs = int(os.environ.get("SPARCH_JOBS") or len(os.sched_getaffinity(0)))
    with ThreadPoolExecutor(jobs) as pool:
        failures = list(pool.map(check, units)).count(False)
    sources = sum(len(unit.sources) for unit in units)
    print(f"{sources} sources in {len(units)} units, {failures} with findings")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve(), Path(sys.argv[2])))
