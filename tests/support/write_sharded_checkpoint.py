"""Two ranks write a checkpoint with uneven row and column shards, and optimizer state."""

import torch
import torch.distributed.checkpoint as dcp
from ranks import be_a_rank
from torch.distributed._shard.sharded_tensor import Shard, init_from_local_shards

# By table: the row edges and the column edges of its shards, which the ranks take in turn.
EDGES = {"a": ([0, 13, 50], [0, 16]), "b": ([0, 50], [0, 3, 8]), "c": ([0, 1, 31, 50], [0, 20, 32])}


def sharded(whole, rows, columns, rank):
    boxes = [(r, c) for r in range(len(rows) - 1) for c in range(len(columns) - 1)]
    shards = [
        Shard.from_tensor_and_offsets(
            whole[rows[r] : rows[r + 1], columns[c] : columns[c + 1]].clone(),
            [rows[r], columns[c]],
            rank,
        )
        for r, c in boxes[rank::2]
    ]
    return init_from_local_shards(shards, *whole.shape)


def main(rank, weights, folder):
    state = {"model": {}, "optimizer": {}}
    for key, whole in torch.load(weights).items():
        edges = EDGES[key.split(".")[-2]]
        state["model"][key] = sharded(whole, *edges, rank)
        state["optimizer"][f"state.{key}.momentum1"] = sharded(whole * 9, *edges, rank)
    dcp.save(state, checkpoint_id=folder)


if __name__ == "__main__":
    be_a_rank(main)
