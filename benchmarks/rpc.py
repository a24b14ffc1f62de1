"""Times the server on loopback against a bare gRPC call and a Python server."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from flags import suite_parser
from processes import BUILD, start, start_sparch
from synthetic import Model
from timing import print_times

CANDIDATES = 256


def main() -> None:
    parser = suite_parser("rpc", __doc__, quick="smaller tables and shorter runs")
    arguments = parser.parse_args()
    scale, requests, seconds = (0.2, 300, 1.5) if arguments.quick else (1, 1000, 5)

    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        model = Model("ranking", scale, scratch)
        columns = {side: sum(t.dim for t in tables) for side, tables in model.sides.items()}
        reply_bytes = 4 * (columns["user"] + CANDIDATES * columns["candidate"])
        peer = Path(__file__).with_name("python_server.py")
        with (
            start_sparch(scratch / "sparch.log", "--model", model.folder, "--threads", 1) as ours,
            start(scratch / "bare.log", BUILD / "bin/bare_server", reply_bytes) as bare,
            start(scratch / "python.log", sys.executable, peer, "ranking", scale) as python,
        ):
            driver = BUILD / "bin/rpc_driver", model.folder, scale, requests, seconds
            command = [*map(str, driver), ours.target, bare.target, python.target]
            figures = json.loads(subprocess.check_output(command))

    times, rates = figures["microseconds"], figures["per_second"]
    figures["ratios"] = {
        "over_transport_floor": times["sparch"] / (times["engine"] + times["bare_call"]),
        # On a busy machine, the Python server may miss the latency bound at every rate.
        "vs_python_server": rates["sparch"] / rates["python_server"]
        if rates["python_server"]
        else None,
    }
    if arguments.json:
        print(json.dumps(figures))
        return
    print(f"ranking, {CANDIDATES} candidates, one request thread; p50 of one call at a time")
    print_times(times)
    print(
        *(f"{name}: {rate:.0f} a second within a 10 ms p99" for name, rate in rates.items()),
        sep="\n",
    )
    print(
        *(f"{name} {ratio and round(ratio, 2)}" for name, ratio in figures["ratios"].items()),
        sep="\n",
    )


if __name__ == "__main__":
    main()
