"""Times the engine on `ranking`, on one thread, beside FBGEMM. See docs/performance.md."""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import bridge
import torch
from fbgemm_peer import FbgemmSide, prepare, require_vector_kernels
from synthetic import Model
from timing import print_times, time_in_turn


def measure(model: Model, arguments: argparse.Namespace) -> dict[str, float]:
    engine = bridge.Engine(model)
    peers = {side: FbgemmSide(tables, torch.device("cpu")) for side, tables in model.sides.items()}
    count = 300 if arguments.quick else 1000
    sides = (engine.add_request(arguments.candidates, arguments.uniform) for _ in range(count))
    inputs = [[(peers[name], prepare(side)) for name, side in request.items()] for request in sides]

    for name, (peer, side) in zip(peers, inputs[0], strict=True):
        print(f"the peer regroups {name} with {peer.choose_fastest_regroup(side)}", file=sys.stderr)
    for request in range(0, count, 50):
        engine.run(request)
        for name, (peer, side) in zip(peers, inputs[request], strict=True):
            expected = peer.lookup_and_regroup(side).flatten()
            torch.testing.assert_close(
                engine.output(name), expected, rtol=0, atol=bridge.FP32_TOLERANCE
            )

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
        times = measure(Model("ranking", 0.2 if arguments.quick else 1, Path(scratch)), arguments)
    ratios = {"vs_torchrec_split": times["fbgemm_split"] / times["sparch"]}
    if arguments.json:
        print(json.dumps({"target": target, "microseconds": times, "ratios": ratios}))
        return
    print(f"ranking, {arguments.candidates} candidates, one thread, {target}")
    print_times(times)


if __name__ == "__main__":
    main()
