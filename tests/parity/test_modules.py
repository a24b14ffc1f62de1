"""Each kind of module, exported and served, against its own forward."""

import pytest
import torch
import torchrec
from torch import nn
from torchrec.modules import feature_processor, feature_processor_, mc_embedding_modules
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.regroup import KTRegroupAsDict
from torchrec.quant import embedding_modules as quant
from torchrec.sparse.jagged_tensor import KeyedTensor, permute_multi_embedding
from torchrec_models import (
    LONGEST,
    ROWS,
    Holder,
    assert_same,
    bags,
    batch,
    id_maps,
    qconfig,
    quantised,
    sequences,
    served,
    table,
)

import sparch

QUANTISED = [torch.qint8, torch.quint4x2, torch.quint2x4, torch.float16, torch.float32]
SERVERS = ["sparch-server", "sparch-server-simulated"]


def check(module, folder, features=None, program=SERVERS[0], unit=2**-24, **options):
    features = batch() if features is None else features
    sparch.export(module, folder, request_only=["user"], **options)
    with served(folder, program) as remote:
        assert_same(remote(features), module(features), unit)


@pytest.mark.parametrize("make", [bags, lambda: bags(weighted=True), sequences])
def test_float_collections(make, folder):
    check(make(), folder)


def test_half_precision_tables(folder):
    half = [table("a", ["user", "item"], data_type=torchrec.DataType.FP16)]
    # PyTorch rounds this module's sums to fp16, and sparch does not.
    check(torchrec.EmbeddingBagCollection(half), folder, unit=2**-11)


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("dtype", QUANTISED)
@pytest.mark.parametrize("make", [bags, sequences])
def test_quantised_collections(make, dtype, split, folder):
    module = quantised(make(), dtype, split)
    has_scales = any(key.endswith("qscale") for key in module.state_dict())
    assert has_scales == (split and not dtype.is_floating_point)
    check(module, folder)


def test_quantised_weighted_mean_divides_by_the_length(folder):
    tables = [table("a", ["user", "item"], pooling="MEAN")]
    check(quantised(torchrec.EmbeddingBagCollection(tables, is_weighted=True), torch.qint8), folder)


def position_weighted(as_collection):
    if as_collection:
        processors = feature_processor_.PositionWeightedModuleCollection(
            {"user": LONGEST, "tags": 20}
        )
    else:
        processors = {
            name: feature_processor_.PositionWeightedModule(LONGEST)
            for name in ("user", "item", "tags")
        }
    module = FeatureProcessedEmbeddingBagCollection(bags(weighted=True), processors)
    for weights in module._feature_processors.parameters():
        weights.data.uniform_(-1, 1)
    return module


@pytest.mark.parametrize("program", SERVERS)
@pytest.mark.parametrize("as_collection", [False, True])
def test_position_weights(as_collection, program, folder):
    check(position_weighted(as_collection), folder, program=program)


def with_qconfig(module):
    module.qconfig = qconfig(torch.qint8)
    return module


def test_quantised_position_weights(folder):
    check(
        quant.FeatureProcessedEmbeddingBagCollection.from_float(
            with_qconfig(position_weighted(True))
        ),
        folder,
    )


RAW_IDS = torch.tensor([*(i * 2**55 + 7 for i in range(-15, 15)), -1, 0])


def managed(pooled, **options):
    pooling = "SUM" if pooled else None
    configs = [table("a", ["user", "item"], pooling=pooling), table("b", ["tags"], pooling=pooling)]
    if pooled:
        module = mc_embedding_modules.ManagedCollisionEmbeddingBagCollection(
            torchrec.EmbeddingBagCollection(configs), id_maps(configs, **options)
        )
    else:
        module = mc_embedding_modules.ManagedCollisionEmbeddingCollection(
            torchrec.EmbeddingCollection(configs), id_maps(configs, **options)
        )
    for seed in range(3):
        module(batch(ids=RAW_IDS[8:], seed=seed))
    return module.eval()


@pytest.mark.parametrize("program", SERVERS)
@pytest.mark.parametrize("pooled", [True, False])
def test_managed_collisions_with_known_and_unknown_ids(pooled, program, folder):
    check(
        managed(pooled), folder, batch(ids=torch.cat([RAW_IDS, torch.tensor([2**63 - 1])])), program
    )


def test_quantised_managed_collisions(folder):
    module = quant.QuantManagedCollisionEmbeddingBagCollection.from_float(
        with_qconfig(managed(True))
    )
    for inner in module.embedding_bags.values():  # from_float leaves the rows unset
        inner.weight.random_(256)
        inner.weight[:, :4] = torch.tensor([2**-7, -1], dtype=torch.float16).view(torch.uint8)
    check(module, folder, batch(ids=RAW_IDS))


def test_export_leaves_a_training_model_as_it_was(folder):
    module = managed(True).train()
    before = {key: value.clone() for key, value in module.state_dict().items()}
    sparch.export(module, folder)
    assert all(inner.training for inner in module.modules())
    torch.testing.assert_close(dict(module.state_dict()), before, rtol=0, atol=0)


def test_export_does_not_fix_the_order_of_features(folder):
    configs = [table("a", ["user", "item"]), table("b", ["tags"])]
    module = mc_embedding_modules.ManagedCollisionEmbeddingBagCollection(
        torchrec.EmbeddingBagCollection(configs), id_maps(configs)
    )
    check(module.eval(), folder, batch(["tags", "item", "user"]))


def test_plain_embeddings(folder):
    model = Holder(
        user=nn.EmbeddingBag(ROWS, 5, mode="mean", padding_idx=3),
        shared=nn.EmbeddingBag(ROWS, 7, mode="sum"),
        tags=nn.Embedding(ROWS, 5, padding_idx=3),
        positions=nn.Embedding(4, 4),
    )
    model.tags.weight = model.user.weight
    for weight in model.parameters():
        weight.data.uniform_(-1, 1)
    report = sparch.export(
        model,
        folder,
        request_only="user",
        features={"shared": ["item"]},
        weighted=["item"],
        exclude=["positions"],
    )
    assert list(report.formats) == ["user", "shared"]
    features = batch(ids=torch.arange(6))
    user, item, tags = (features[name] for name in ("user", "item", "tags"))
    expected = {
        "user": model.user(user.values(), user.offsets()[:-1]),
        "item": model.shared(item.values(), item.offsets()[:-1], item.weights()),
        "tags": torchrec.JaggedTensor(model.tags(tags.values()), lengths=tags.lengths()),
    }
    with served(folder) as remote:
        assert_same(remote(features), expected)


GROUPS = {"both": ["tags", "user", "item@b", "user"], "mine": ["user"]}


@pytest.mark.parametrize("rule", ["concat", "first", "last", None])
def test_duplicate_keys(rule, folder):
    other = torchrec.EmbeddingBagCollection([table("a", ["user"], 4)])
    model = Holder(
        one=bags(), two=other, regroup=KTRegroupAsDict(list(GROUPS.values()), list(GROUPS))
    )
    features = batch()
    pooled = [model.one(features), model.two(features)]
    if rule is None:
        with pytest.warns(UserWarning, match="duplicate_keys="):
            sparch.export(model, folder, request_only=["user"])
    else:
        sparch.export(model, folder, request_only=["user"], duplicate_keys=rule)
    expected = {
        None: lambda: model.regroup(pooled).values(),
        "last": lambda: KeyedTensor.regroup(pooled, list(GROUPS.values())),
        "first": lambda: permute_multi_embedding(pooled, list(GROUPS.values())),
        "concat": lambda: [
            torch.cat([kt[key] for key in keys for kt in pooled if key in kt.to_dict()], 1)
            for keys in GROUPS.values()
        ],
    }[rule]()
    with served(folder) as remote:
        assert_same(remote(features), dict(zip(GROUPS, expected, strict=True)))
        assert remote.metadata.outputs["mine"].request_only


def test_row_zero_is_what_a_quantised_module_does(folder):
    features = batch(ids=torch.tensor([-1, -5, ROWS, 2**20, 1, 2]))
    module = quantised(bags(), torch.qint8)
    sparch.export(module, folder, out_of_range="row_zero")
    with served(folder) as remote:
        actual = remote(features)  # first, because FBGEMM rewrites the ids
    assert_same(actual, module(features))


@pytest.mark.parametrize("program", SERVERS)
def test_cut_and_padded_sequences(program, folder):
    module, features = sequences(), batch(ids=torch.arange(5))
    options = {
        "max_length": 4,
        "keep": "last",
        "padding_id": 0,
        "default_id": 9,
        "out_of_range": "skip",
    }
    sparch.export(module, folder, request_only=["user"], padded=["user", "item"], **options)
    with served(folder, program) as remote:
        actual = remote(features)
    for name in ("user", "item"):
        kept = [bag[bag != 0][-4:].tolist() or [9] for bag in features[name].to_dense()]
        lengths = torch.tensor([len(bag) for bag in kept])
        rows = module.embeddings["a"](torch.tensor([id_ for bag in kept for id_ in bag]))
        assert torch.equal(
            actual[name], torchrec.JaggedTensor(rows, lengths=lengths).to_padded_dense(4)
        )
        assert actual[f"{name}.lengths"].tolist() == lengths.tolist()


class Doubled(torchrec.EmbeddingBagCollection):
    def forward(self, features):
        return super().forward(features) * 2


def hooked():
    module = bags()
    module.embedding_bags["a"].register_forward_hook(lambda *call: call[2] * 2)
    return module


def inner_changed(**attributes):
    module = bags()
    vars(module.embedding_bags["a"]).update(attributes)
    return module


def mapped_twice():
    configs = [table("a", ["user", "item"]), table("b", ["user"])]
    return mc_embedding_modules.ManagedCollisionEmbeddingBagCollection(
        torchrec.EmbeddingBagCollection(configs), id_maps(configs)
    )


def secretly_changed():
    module = bags()
    module._feature_names[0] = ["item", "user"]
    return module


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: nn.EmbeddingBag(5, 4, mode="max"), "max"),
        (lambda: nn.Embedding(5, 4, max_norm=1), "max_norm"),
        (lambda: Doubled([table("a", ["user"])]), "its forward"),
        (hooked, "hook"),
        (secretly_changed, "result for 'user'"),
        (lambda: inner_changed(mode="max"), "differs from its config"),
        (lambda: inner_changed(padding_idx=1), "differs from its config"),
        (lambda: inner_changed(forward=print), "its forward"),
        (mapped_twice, "'user' feeds several tables"),
        (lambda: feature_processor.PositionWeightedProcessor({"user": 3}), "cannot reproduce"),
        (lambda: managed(True, input_hash_func=lambda ids, size: ids % size), "input_hash_func"),
        (lambda: bags(device=torch.device("meta")), "checkpoint="),
    ],
)
def test_what_cannot_be_reproduced_is_refused_by_name(make, words, folder):
    with pytest.raises(sparch.ExportError, match=rf"odd_one.*{words}"):
        sparch.export(Holder(fine=nn.EmbeddingBag(3, 4), odd_one=make()), folder)
    assert not list(folder.parent.iterdir())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"request_only": ["usr"]}, "request_only: ..usr"),
        ({"groups": {"g": ["item"]}}, "group 'g'.*item@a"),
        ({"quantize": "int3"}, "quantize is one of"),
        ({"out_of_range": {"z": "skip"}}, "out_of_range: ..z"),
        ({"default_id": {"tags": ROWS}}, "'tags': default_id 50"),
        ({"padded": ["tags"]}, "'tags': padded needs"),
        ({"max_length": -1}, "does not fit"),
        ({"keep": "last"}, "keep needs"),
        ({"max_length": 2**31}, "over the limit"),
        ({"weighted": ["tags"]}, "weighted: ..tags"),
    ],
)
def test_wrong_options_are_named(options, words, folder):
    with pytest.raises(sparch.ExportError, match=words):
        sparch.export(bags(), folder, **options)


def test_what_would_be_served_wrongly_or_not_at_all_is_refused(folder):
    def tower():
        return Holder(sparse=bags(), regroup=KTRegroupAsDict([["user"]], ["g"]))

    for model, options, words in [
        (nn.EmbeddingBag(9, 4, padding_idx=0), {"padding_id": -1}, "module's own, 0"),
        (nn.EmbeddingBag(9, 4), {"features": {"": ["a\tb"]}}, "printable"),
        (sequences(), {"groups": {"tags.lengths": ["user"]}}, "clashes"),
        (Holder(one=tower(), two=tower()), {}, "several KTRegroupAsDicts"),
    ]:
        with pytest.raises(sparch.ExportError, match=words):
            sparch.export(model, folder, **options)
