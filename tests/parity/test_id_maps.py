"""Hashed and sharded id maps, against TorchRec's modules and FBGEMM's operators."""

import pytest
import torch
import torchrec
from programs import serve, sparch
from torchrec.modules import mc_modules
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection

import sparch as package

ROWS, CPU = 48, torch.device("cpu")


def collection_with(id_map, device=CPU):
    """Row i of its table holds i."""
    configs = [torchrec.EmbeddingBagConfig(ROWS, 4, "t", feature_names=["f"])]
    bags = torchrec.EmbeddingBagCollection(configs, device=device)
    bags.embedding_bags["t"].weight.data[:] = torch.arange(ROWS)[:, None]
    maps = mc_modules.ManagedCollisionCollection({"t": id_map}, configs)
    return ManagedCollisionEmbeddingBagCollection(bags, maps).eval()


def served_rows(folder, ids):
    assert "WRONG" not in sparch("verify", folder)
    with serve("--model", folder) as server, package.Client(server.target) as client:
        return client.predict(folder.name, None, {"f": ids})["f"][:, 0].tolist()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"output_segments": [0, 5, 30, ROWS], "inference_dispatch_div_train_world_size": True},
        {"input_hash_size": 1000},
        {"input_hash_size": 1000, "inference_dispatch_div_train_world_size": True},
        {"opt_in_prob": 50, "percent_reserved_slots": 25},
        {"disable_fallback": True},
    ],
)
def test_hashed_id_maps(folder, options):
    id_map = HashZchManagedCollisionModule(ROWS, CPU, 3, max_probe=4, **options)
    ids = torch.arange(0 if "input_hash_size" in options else -40, 1000)
    if "input_hash_size" not in options:
        ids = torch.cat([ids, torch.randint(-(2**62), 2**62, (200,))])
    # The op only reads on a CPU. Ids go into any slot of their bucket, so a probe misses some.
    for id_ in ids[torch.randperm(len(ids))[:60]]:
        stored, size, first = id_map.input_mapper(id_[None])
        id_map._hash_zch_identities.data[first + torch.randint(int(size), ())] = stored
    model = collection_with(id_map)
    package.export(model, folder)
    features = torchrec.KeyedJaggedTensor(["f"], ids, lengths=torch.ones_like(ids))
    expected = model(features)[0]["f"][:, 0].tolist()
    assert len(set(expected)) > 3
    assert served_rows(folder, ids) == expected

    stored = folder.with_name("stored")
    sparch("import", folder, stored, "--table", "t")
    assert served_rows(stored, ids) == expected
    if not options:
        with pytest.raises(package.ExportError, match="hashed or sharded id map"):
            package.export(model, folder.with_name("old"), format_version=1)


def test_an_unseen_id_reads_the_last_row_of_its_own_rank(folder):
    policy = mc_modules.LFU_EvictionPolicy()
    model = collection_with(mc_modules.MCHManagedCollisionModule(ROWS, CPU, policy, 1))
    state, ranks = model.state_dict(), 3
    (key,) = (key for key in state if key.endswith("_output_segments_tensor"))
    state[key][: ranks + 1] = torch.arange(ranks + 1) * ROWS // ranks
    package.export(model, folder, checkpoint=state)

    # This is how the sharded module sends ids to ranks.
    ids = torch.cat([torch.arange(-9, 9), torch.randint(-(2**63), 2**63 - 1, (200,))])
    lengths, *_ = torch.ops.fbgemm.block_bucketize_sparse_features(
        torch.ones_like(ids),
        ids,
        bucketize_pos=False,
        sequence=False,
        block_sizes=torch.tensor([-(-(2**63 - 1) // ranks)]),
        total_num_blocks=torch.tensor([ranks]),
        my_size=ranks,
        keep_orig_idx=True,
    )
    rank = lengths.view(ranks, -1).argmax(0)
    assert served_rows(folder, ids) == ((rank + 1) * ROWS // ranks - 1).tolist()

    del state[key]
    with pytest.warns(UserWarning, match="does not tell how table 't' was sharded"):
        package.export(model, folder.with_name("unknown"), checkpoint=state)
