"""TorchRec's tensors in the client, and the module that stands in for the collections."""

import copy

import pytest
import torch
import torchrec
from programs import serve
from torchrec.models.dlrm import DLRM
from torchrec_models import COUNTS, assert_same, bags, batch, served, table

import sparch
from sparch.torch import RemoteSparseArch


def test_a_dense_model_runs_unchanged(folder):
    tables = [table(name, [name]) for name in ("user", "item", "tags")]
    model = DLRM(torchrec.EmbeddingBagCollection(tables), 4, [16], [8, 1])
    dense, features = torch.rand(sum(COUNTS), 4), batch()
    expected = model(dense, features)
    sparch.export(model, folder, request_only=["user"])
    with served(folder) as remote:
        model.sparse_arch.embedding_bag_collection = remote
        torch.testing.assert_close(model(dense, features), expected)


def test_repeated_user_features_are_sent_once(folder, monkeypatch):
    module, features = bags(weighted=True), batch()
    sparch.export(module, folder, request_only=["user"])
    with served(folder) as remote:
        sent, predict = [], remote.client.predict
        monkeypatch.setattr(
            remote.client,
            "predict",
            lambda *a, **k: sent.append(list(k["counts"])) or predict(*a, **k),
        )
        assert_same(remote(features), module(features))
        # The same ids with another weight are another user.
        features["user"].weights()[-1] += 1
        assert_same(remote(features), module(features))
        assert sent == [COUNTS, [3, 1, 3, 1]]

        empty = torchrec.KeyedJaggedTensor(
            features.keys(), torch.empty(0).long(), lengths=torch.empty(0).long()
        )
        assert remote(empty)["user"].shape == (0, 16)


def test_dicts_copies_and_features_given_twice(folder):
    module, features = bags(weighted=True), batch()
    sparch.export(module, folder, request_only=["user"])
    with served(folder) as remote:
        assert_same(remote(features.to_dict()), module(features))
        assert_same(copy.deepcopy(remote)(features, features), module(features))
        other = batch()
        other.weights().mul_(2)
        with pytest.raises(sparch.InvalidRequest, match="different weights"):
            remote(features, other)


def test_user_features_given_apart(folder):
    module = bags()
    sparch.export(module, folder, request_only=["user"])
    with served(folder, dtype=torch.bfloat16) as remote:
        actual = remote(batch(["item", "tags"]), request={"user": [4]})["user"]
    assert torch.equal(actual, module.embedding_bags["a"].weight[4].bfloat16().expand(8, 16))


def test_keyed_jagged_tensors_in_the_client(folder):
    module = bags()
    sparch.export(module, folder)
    keys, values = ["tags", "item", "user"], torch.tensor([1, 2, 3, 4, 5, 6, 7])
    by_offsets = torchrec.KeyedJaggedTensor(
        keys, values.int(), offsets=torch.tensor([0, 1, 3, 3, 4, 6, 7]).int()
    )
    variable = {
        "lengths": torch.tensor([1, 2, 0, 1, 2, 1]),
        "stride_per_key_per_rank": [[3], [1], [2]],
    }
    inverse = (["item", "user", "tags"], torch.tensor([[0, 0, 0, 0], [1, 0, 0, 1], [2, 1, 0, 1]]))
    expandable = torchrec.KeyedJaggedTensor(keys, values, inverse_indices=inverse, **variable)
    with served(folder) as remote:
        for features in (by_offsets, expandable):
            outputs = remote.client.predict("model", candidates=features)
            assert_same(
                {key: torch.tensor(rows) for key, rows in outputs.items()}, module(features)
            )
        with pytest.raises(sparch.InvalidRequest, match="varies by key"):
            remote(torchrec.KeyedJaggedTensor(keys, values, **variable))


def test_new_embeddings_under_the_same_name_and_version_are_refused(tmp_path):
    old, new = (sparch.export(bags(), tmp_path / name / "model") for name in ("old", "new"))
    with serve("--model", old.path) as first, serve("--model", new.path) as second:
        remote = RemoteSparseArch(
            [first.target, second.target], "model", fingerprint=old.fingerprint
        )
        with pytest.raises(sparch.VersionMismatch, match=new.fingerprint):
            remote(batch())
        with pytest.raises(sparch.VersionMismatch):
            RemoteSparseArch(second.target, "model", fingerprint=old.fingerprint)
        with pytest.raises(sparch.NotFound):
            RemoteSparseArch(first.target, "model", version=2)
