"""Times a table of ten times the memory budget on SSD against RAM, and checks the planner."""

import json
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from flags import suite_parser
from processes import BUILD, sparch, start_sparch
from safetensors.numpy import save_file

EXPONENTS = 1.05, 1.2, 1.4


def planned_bytes(folder: Path, *flags: object) -> int:
    """Returns the RAM that the planner predicts before any request."""
    cpu = json.loads(sparch("plan", folder, "--json", *flags))["devices"][0]
    return int(cpu["total_bytes"] - cpu["buffer_bytes"])


def write_mapped(folder: Path, rows: int) -> Path:
    """Narrow rows with an id map, and optimizer state that serving leaves out."""
    folder.mkdir()
    numbers = np.arange(rows)
    tensors: dict[str, Any] = {
        "t": np.ones((rows, 32), np.float32),
        "ids": numbers * 7919,
        "rows": numbers,
    }
    save_file(tensors, folder / "tables.safetensors")
    (folder / "model.pbtxt").write_text(
        "format_version: 1 collections { name: 'c' lookups { feature: 'f' table: 't' } }"
        "tables { name: 't' dim: 16 optimizer: ADAGRAD state_offset: 64"
        " id_map { ids { tensor: 'ids' } rows { tensor: 'rows' } } }"
    )
    return folder


def measure_plans(folders: dict[str, Path], scratch: Path) -> dict[str, dict[str, int]]:
    """Compares each prediction with a server's growth over one that has a tiny model."""

    def resident(folder: Path) -> int:
        with start_sparch(scratch / "log", "--model", folder) as server:
            return server.resident_bytes()

    empty = resident(write_mapped(scratch / "tiny", 1))
    figures = {
        name: {"planned": planned_bytes(folder), "measured": resident(folder) - empty}
        for name, folder in folders.items()
    }
    ssd = json.loads(sparch("plan", folders["ssd"], "--json"))["devices"][1]["total_bytes"]
    files = sum(path.stat().st_size for path in folders["ssd"].glob("ssd-*/*"))
    return figures | {"ssd_files": {"planned": ssd, "measured": files}}


def main() -> None:
    parser = suite_parser("stores", __doc__, quick="a smaller table")
    arguments = parser.parse_args()
    scale = 0.02 if arguments.quick else 1
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        ram, ssd = scratch / "ram/large", scratch / "ssd/large"
        sparch("synth", "large", ram, "--scale", scale)
        start = time.monotonic()
        sparch("import", ram, ssd, "--table", "items")
        import_seconds = time.monotonic() - start
        budget = planned_bytes(ram) // 10
        config = ssd / "model.pbtxt"
        config.write_text(
            config.read_text().replace("store {", f"cache_bytes: {budget * 9 // 10} store {{")
        )
        folders = {
            "ram": ram,
            "ssd": ssd,
            "id_map": write_mapped(scratch / "mapped", int(4e6 * scale)),
        }
        memory = measure_plans(folders, scratch)
        runs = {}
        for exponent in EXPONENTS:
            for path in ssd.glob("ssd-*/*"):
                path.read_bytes()
            with (
                start_sparch(scratch / "ram.log", "--model", ram) as near,
                start_sparch(scratch / "ssd.log", "--model", ssd, "--memory-budget", budget) as far,
            ):
                driver = (
                    BUILD / "bin/stores_driver",
                    ram,
                    ssd,
                    scale,
                    exponent,
                    near.target,
                    far.target,
                )
                runs[exponent] = json.loads(subprocess.check_output([*map(str, driver)]))
                runs[exponent]["resident_mib"] = far.resident_bytes() / 2**20

    if arguments.json:
        print(
            json.dumps(
                {"budget": budget, "import_seconds": import_seconds, "bytes": memory, "runs": runs}
            )
        )
        return
    print(f"a budget of {budget >> 20} MiB; imported in {import_seconds:.1f} s; times in us")
    print(f"{'exponent':28}", *(f"{exponent:9}" for exponent in runs))
    for figure in runs[EXPONENTS[0]]:
        print(f"{figure:28}", *(f"{run[figure]:9.3f}" for run in runs.values()))
    for case, sizes in memory.items():
        print(f"{case:12}", *(f"{kind} {size / 2**20:8.1f} MiB " for kind, size in sizes.items()))


if __name__ == "__main__":
    main()
