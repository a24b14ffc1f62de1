"""Small real TorchRec modules, their inputs, and comparison with a server."""

import contextlib
import copy

import torch
import torchrec
from programs import serve
from programs import sparch as tool
from torchrec import KeyedJaggedTensor
from torchrec.inference.modules import quantize_embeddings
from torchrec.modules import mc_modules
from torchrec.quant.embedding_modules import (
    quant_prep_enable_quant_state_dict_split_scale_bias_for_types,
)

import sparch
from sparch.torch import RemoteSparseArch

ROWS = 50
COUNTS = [3, 1, 4]
LONGEST = 9


class Holder(torch.nn.Module):
    def __init__(self, **modules):
        super().__init__()
        for name, module in modules.items():
            self.add_module(name, module)


def table(name, features, dim=16, pooling="SUM", rows=ROWS, **fields):
    fields |= {"feature_names": features, "weight_init_min": -1, "weight_init_max": 1}
    if pooling is None:
        return torchrec.EmbeddingConfig(rows, dim, name, **fields)
    return torchrec.EmbeddingBagConfig(
        rows, dim, name, pooling=torchrec.PoolingType[pooling], **fields
    )


def bags(weighted=False, device=None):
    """A mean table between two sum tables, which a quantised collection reorders."""
    pooling = "SUM" if weighted else "MEAN"
    tables = [
        table("a", ["user", "item"]),
        table("b", ["item"], 8, pooling),
        table("c", ["tags"], 32),
    ]
    return torchrec.EmbeddingBagCollection(tables, weighted, device)


def sequences():
    return torchrec.EmbeddingCollection(
        [table("a", ["user", "item"], pooling=None), table("b", ["tags"], pooling=None)]
    )


def id_maps(configs, **options):
    modules = {
        config.name: mc_modules.MCHManagedCollisionModule(
            ROWS, torch.device("cpu"), mc_modules.LFU_EvictionPolicy(), 1, **options
        )
        for config in configs
    }
    return mc_modules.ManagedCollisionCollection(modules, configs)


def qconfig(dtype):
    observer = torch.ao.quantization.PlaceholderObserver.with_args
    return torch.ao.quantization.QConfig(observer(dtype=torch.float32), observer(dtype=dtype))


def quantised(module, dtype, split=False):
    holder = Holder(inner=copy.deepcopy(module))
    if split:
        quant_prep_enable_quant_state_dict_split_scale_bias_for_types(holder, [type(module)])
    mapping = {torchrec.EmbeddingCollection: torchrec.quant.embedding_modules.EmbeddingCollection}
    spec = [torchrec.EmbeddingCollection]
    module = quantize_embeddings(holder, dtype, True, spec, mapping).inner
    assert type(module).__module__ == "torchrec.quant.embedding_modules"
    return module


def batch(names=("user", "item", "tags"), ids=None, seed=0):
    """A row per candidate, with "user" repeated within each request. Weights are in [-1, 1]."""
    generator = torch.Generator().manual_seed(seed)
    pool = torch.arange(ROWS) if ids is None else ids

    def bag():
        length = int(torch.randint(LONGEST + 1, (), generator=generator))
        picks = torch.randint(len(pool), (length,), generator=generator)
        return pool[picks], torch.rand(length, generator=generator) * 2 - 1

    rows = []
    for name in names:
        for count in COUNTS:
            rows += [bag()] * count if name == "user" else [bag() for _ in range(count)]
    values, weights = (torch.cat(part) for part in zip(*rows, strict=True))
    return KeyedJaggedTensor(
        list(names), values, weights, torch.tensor([len(row[0]) for row in rows])
    )


@contextlib.contextmanager
def served(folder, program="sparch-server", **options):
    assert "WRONG" not in tool("verify", folder)
    with (
        serve("--model", folder, program=program) as server,
        sparch.Client(server.target) as client,
    ):
        yield RemoteSparseArch(client, folder.name, **options)


def assert_same(actual, expected, unit=2**-24):
    """Both sides round each of up to LONGEST terms, below 3 in size, 2 * LONGEST + 3 times."""
    expected = expected[0] if isinstance(expected, tuple) else expected
    expected = expected if isinstance(expected, dict) else expected.to_dict()
    assert set(actual) == set(expected)
    for key, want in expected.items():
        got = actual[key]
        if isinstance(want, torchrec.JaggedTensor):
            assert got.lengths().tolist() == want.lengths().tolist()
            got, want = got.values(), want.values()
        assert want.abs().max() > 0.1
        tolerance = 3 * LONGEST * (2 * (2 * LONGEST + 3) * 2**-24 + unit)
        torch.testing.assert_close(got, want.float(), rtol=0, atol=tolerance)
