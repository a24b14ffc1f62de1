"""Runs a script as the two ranks of a gloo process group."""

import os
import subprocess
import sys
import tempfile

import torch.distributed as dist
from programs import ENVIRONMENT

RANKS = "0", "1"


def run_ranks(script, *arguments):
    """Waits for both ranks of a script that calls `be_a_rank`, and asserts that they succeeded."""
    environment = {**ENVIRONMENT, "GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, script, f"{folder}/store"]
        ranks = [subprocess.Popen([*command, rank, *arguments], env=environment) for rank in RANKS]
        try:
            assert [rank.wait(240) for rank in ranks] == [0, 0]
        finally:
            for rank in ranks:
                rank.kill()
                rank.wait()


def be_a_rank(work):
    """Calls `work(rank, *arguments)` in the group and ends the process. `work` closes its files."""
    path, rank, *arguments = sys.argv[1:]
    store = dist.FileStore(path, len(RANKS))
    dist.init_process_group("gloo", store=store, rank=int(rank), world_size=len(RANKS))
    try:
        work(int(rank), *arguments)
    finally:
        store.set(rank, "ended")
    # Through the store, so that neither closes a socket that the other still reads.
    store.wait(list(RANKS))
    # Gloo's threads outlive destroy_process_group while anything refers to the group. One that
    # frees a tensor as the interpreter shuts down aborts the process, so skip the shutdown.
    sys.stdout.flush()
    os._exit(0)
