"""Times the engine on `ranking`, on one thread, beside FBGEMM. See docs/performance.md."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import bridge
import torch
from fbgemm_peer import FbgemmSide, prepare, require_vector_kernels


def time_in_turn(
    contenders: dict[str, Callable[[int], object]], requests: int, passes: int
) -> dict[str, float]:
    """Microseconds per request: the median of the passes, after one to warm up."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(passes + 1):
        for name, run in contenders.items():
            start = time.perf_counter()
            for request in range(requests):
                run(request)
            times[name].append((time.perf_counter() - start) / requests * 1e6)
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def measure(folder: Path, scale: float, arguments: argparse.Namespace) -> dict[str, float]:
    synth = [
        str(bridge.BUILD / "bin/sparch"),
        "synth",
        "ranking",
        str(folder),
        "--scale",
        str(scale),
    ]
    subprocess.check_output(synth)
    engine = bridge.Engine("ranking", scale, folder)
    peers = {side: FbgemmSide(folder, side == "user") for side in ("user", "candidate")}
    count = 300 if arguments.quick else 1000
    sides = (engine.add_request(arguments.candidates, arguments.uniform) for _ in range(count))
    inputs = [[(peers[name], prepare(side)) for name, side in request.items()] for request in sides]

    for name, (peer, side) in zip(peers, inputs[0], strict=True):
        print(f"the peer regroups {name} with {peer.choose_fastest_regroup(side)}", file=sys.stderr)
    for request in range(0, count, 50):
        engine.run(request)
        for name, (peer, side) in zip(peers, inputs[request], strict=True):
            expected = peer.lookup_and_regroup(side).flatten()
            # Up to 400 roundings of sums that stay below 64, which are 2**-19 each at most.
            torch.testing.assert_close(engine.output(name), expected, rtol=0, atol=400 * 2**-19)

    contenders: dict[str, Callable[[int], object]] = {
        "sparch": engine.run,
        "fbgemm_split": lambda i: [peer.lookup_and_regroup(side) for peer, side in inputs[i]],
        "fbgemm_split_no_regroup": lambda i: [peer.lookup(side) for peer, side in inputs[i]],
    }
    return time_in_turn(contenders, count, passes=3 if arguments.quick else 7)


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks/run engine", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="smaller tables and fewer requests")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--candidates", type=int, default=256)
    parser.add_argument("--uniform", action="store_true", help="uniform ids, not a power law")
    parser.add_argument("--target", help="sparch's instruction set, such as AVX2")
    arguments = parser.parse_args()

    require_vector_kernels()
    torch.set_num_threads(1)
    target = bridge.use_target(arguments.target)
    with tempfile.TemporaryDirectory() as scratch, torch.inference_mode():
        times = measure(Path(scratch, "ranking"), 0.2 if arguments.quick else 1, arguments)
    ratios = {"vs_torchrec_split": times["fbgemm_split"] / times["sparch"]}
    if arguments.json:
        print(json.dumps({"target": target, "microseconds": times, "ratios": ratios}))
        return
    print(f"ranking, {arguments.candidates} candidates, one thread, {target}")
    for name, micros in times.items():
        print(f"{name:28}{micros:8.0f} us{micros / times['sparch']:8.2f} x")


if __name__ == "__main__":
    main()
