"""Runs clang-tidy on every source of a finished Ninja build, skipping those that passed before.

A pass is remembered by the content of all that the source includes, not by paths or times.
"""

import functools
import hashlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# Older ones walk the system's headers too, which takes three times as long.
TIDY = "clang-tidy-22"
ROOT = Path(__file__).resolve().parents[2]


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


@functools.cache
def digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def includes_by_source(build: Path) -> dict[Path, list[Path]]:
    includes = {}
    for record in output_of("ninja", "-C", build, "-t", "deps").split("\n\n"):
        paths = [(build / line.strip()).resolve() for line in record.splitlines()[1:]]
        if paths:
            includes[paths[0]] = paths
    return includes


def main(build: Path, passed: Path) -> int:
    passed.mkdir(parents=True, exist_ok=True)
    includes = includes_by_source(build)
    version = output_of(TIDY, "--version").splitlines()[0]
    commands = {
        source: entry["command"].replace(str(ROOT), "")
        for entry in json.loads((build / "compile_commands.json").read_text())
        if (source := Path(entry["file"]).resolve()).suffix == ".cc" and build not in source.parents
    }

    def check(source: Path) -> bool:
        configs = [path for folder in source.parents if (path := folder / ".clang-tidy").exists()]
        facts = [version, commands[source], *map(digest, configs + includes[source])]
        stamp = passed / hashlib.sha256("\n".join(facts).encode()).hexdigest()
        if stamp.exists():
            return True
        result = subprocess.run(
            [TIDY, "--quiet", "-p", build, source], check=False, capture_output=True, text=True
        )
        if result.returncode != 0:
            print(result.stdout or result.stderr, flush=True)
            return False
        stamp.touch()
        return True

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        failures = list(pool.map(check, commands)).count(False)
    print(f"{len(commands)} sources, {failures} with findings")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve(), Path(sys.argv[2])))
