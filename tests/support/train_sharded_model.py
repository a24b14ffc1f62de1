"""Two ranks train a sharded TorchRec model on the CPU, and save it with its fused optimizer.

Beside the checkpoint, each rank saves what FBGEMM itself holds, for tests to compare with.
"""

from itertools import zip_longest

import torch
import torch.distributed.checkpoint as dcp
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from ranks import be_a_rank
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan
from torchrec_models import Holder, batch, table

# By table: its dim, and the optimizer of its own weight. The others get the sharder's.
# FBGEMM has no Adam for the CPU.
TABLES = {
    "sgd": (8, torch.optim.SGD),
    "rowwise": (8, None),
    "adagrad": (24, torch.optim.Adagrad),
    "columns": (16, None),
}


def model_and_sharder():
    tables = [table(name, [name], dim) for name, (dim, _) in TABLES.items()]
    module = torchrec.EmbeddingBagCollection(tables, device=torch.device("meta"))
    for name, (_, optimizer) in TABLES.items():
        if optimizer is not None:
            weight = module.embedding_bags[name].weight
            _apply_optimizer_in_backward(optimizer, [weight], {"lr": 0.1})
    fused_params = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD}
    return Holder(sparse=module), EmbeddingBagCollectionSharder(fused_params=fused_params)


def held_by_fbgemm(sharded):
    """For each shard: its table, first row and column, optimizer, weights and states."""
    for lookup in sharded._lookups:
        for kernel in lookup._emb_modules:
            bags = kernel.emb_module
            parts = bags.split_embedding_weights(), bags.split_optimizer_states()
            for config, weights, states in zip_longest(kernel.config.embedding_tables, *parts):
                at = config.local_metadata.shard_offsets
                yield config.name, at, bags.optimizer.name, weights, states


def main(rank, folder):
    model, sharder = model_and_sharder()
    shardings = {
        "sgd": sharding_plan.table_wise(0, compute_kernel="fused"),
        "rowwise": sharding_plan.row_wise(compute_kernel="fused"),
        "adagrad": sharding_plan.column_wise([0, 1], compute_kernel="fused"),
        "columns": sharding_plan.column_wise([1, 0], compute_kernel="fused"),
    }
    plan = sharding_plan.construct_module_sharding_plan(
        model.sparse, shardings, sharder, local_size=2, world_size=2, device_type="cpu"
    )
    model = DistributedModelParallel(
        model, device=torch.device("cpu"), plan=ShardingPlan({"sparse": plan}), sharders=[sharder]
    )
    for step in range(3):
        ids = batch(TABLES, seed=2 * step + rank)
        ids = torchrec.KeyedJaggedTensor(ids.keys(), ids.values(), lengths=ids.lengths())
        model.module.sparse(ids).values().square().sum().backward()
    state = {"model": model.state_dict(), "optimizer": model.fused_optimizer.state_dict()}
    dcp.save(state, checkpoint_id=f"{folder}/checkpoint")
    torch.save(list(held_by_fbgemm(model.module.sparse)), f"{folder}/fbgemm{rank}")


if __name__ == "__main__":
    be_a_rank(main)
