"""Exports a model that takes plain tensors, serves it, and compares its scores with PyTorch's."""

import contextlib
import copy
from unittest import mock

import numpy as np
import torch
from programs import serve

import sparch
from sparch._export.head.factoring import cost, factor
from sparch._export.head.trace import Tracer

COUNTS = [5, 0, 1, 40]
KEY = "item_key"


def padded(rows, length, limit, padding=0):
    """Histories of every length from 1 up, padded at the end."""
    real = torch.arange(length) <= torch.randint(length, (rows, 1))
    return torch.randint(1, limit, (rows, length)).where(real, padding)


def features(report, tensors):
    """Returns each tensor in the form that the report asks for."""
    matrices = {n: t.reshape(len(t), -1) for n, t in tensors.items() if n in report.inputs}
    return {
        name: sparch.Dense(matrix) if report.inputs[name].dense else matrix.long()
        for name, matrix in matrices.items()
    }


def predict(client, folder, report, users, items, counts=COUNTS):
    sides = features(report, users), features(report, items)
    return client.predict(folder.name, *sides, counts=counts)


def draw(make, request_only):
    """Returns request-only inputs, per-candidate ones, and all of them as the model takes them."""
    users = {name: t for name, t in make(len(COUNTS)).items() if name in request_only}
    items = {name: t for name, t in make(sum(COUNTS)).items() if name not in request_only}
    repeated = {name: t.repeat_interleave(torch.tensor(COUNTS), 0) for name, t in users.items()}
    return users, items, repeated | items


def last_rows(sent, count):
    return {
        name: sparch.Dense(rows.values[-count:])
        if isinstance(rows, sparch.Dense)
        else rows[-count:]
        for name, rows in sent.items()
    }


def catalog_of(items, count):
    """Takes features as they are sent. Each candidate becomes an item, whose key is its number."""
    columns = {
        n: rows.values if isinstance(rows, sparch.Dense) else rows for n, rows in items.items()
    }
    columns = {n: rows.tolist() if torch.is_tensor(rows) else rows for n, rows in columns.items()}
    return sparch.Catalog(columns | {KEY: list(range(count))}, key=KEY)


@contextlib.contextmanager
def one_trace():
    """Tracing takes most of an export's time, so the exports of one model share the first trace.

    The later ones may have fewer outputs.
    """
    trace, traces = Tracer.trace, []

    def shared(tracer):
        traces[:] = traces or [trace(tracer)]
        own = copy.deepcopy(traces[0])
        own.outputs = {name: own.outputs[name] for name in tracer.outputs}
        return own

    with mock.patch.object(Tracer, "trace", shared):
        yield


@contextlib.contextmanager
def factoring_always_pays():
    """Most models here are too small to gain from a rewrite, which would then go untested."""
    with mock.patch.object(factor, "pays", return_value=True), mock.patch.object(cost, "FETCH", 0):
        yield


def assert_factoring_agrees(model, folder, users, items, counts, **options):
    """Compares the plain head with those for a catalog of all the `items`' features, and of some.

    Each is called with features and by id, for all requests and for the last one alone.
    """
    supplied = {"plain": [], "all": [*items], "some": [*items][::2]}
    folders = {name: folder.with_name(name) for name in supplied}
    options.pop("format_version", None)
    for name, columns in supplied.items():
        catalog = catalog_of({column: items[column] for column in columns}, sum(counts))
        with factoring_always_pays():
            sparch.export(model, folders[name], factor=name != "plain", catalog=catalog, **options)
    flags = [flag for path in folders.values() for flag in ("--model", path)]
    with serve(*flags) as server, sparch.Client(server.target) as client:

        def scores(name, sent):
            alone = last_rows(users, 1), last_rows(sent, counts[-1])
            return {
                "together": client.predict(name, users, sent, counts=counts),
                "alone": client.predict(name, *alone, counts=counts[-1:]),
            }

        expected = scores("plain", items)
        for name in "all", "some":
            by_id = {n: rows for n, rows in items.items() if n not in supplied[name]}
            for sent in items, by_id | {KEY: torch.arange(sum(counts))}:
                for call, reply in scores(name, sent).items():
                    assert_rounded(reply, expected[call], f"{name}, {call}, from {[*sent]}")


def assert_rounded(actual, expected, what):
    assert [*actual] == [*expected], what
    for name, values in expected.items():
        rounding = 1e-5 * np.abs(values).max()
        np.testing.assert_allclose(actual[name], values, 0, rounding, err_msg=f"{name}: {what}")


def assert_scores(reply, expected):
    for name, values in (expected if isinstance(expected, dict) else {"score": expected}).items():
        # Scores that hardly vary would hide a wrong input.
        assert values.std(0).max() > 1e-3, name
        actual = torch.tensor(reply[name])
        torch.testing.assert_close(
            actual, values.float(), rtol=1e-4, atol=1e-5, msg=lambda m, n=name: f"{n}: {m}"
        )


def assert_serves(
    model, folder, make, request_only=(), arguments=lambda named: (named,), **options
):
    """`make` returns some random rows by name, and `arguments` turns those into forward's."""
    options |= {"example_inputs": arguments(make(6)), "request_only": request_only}
    users, items, whole = draw(make, request_only)
    with one_trace():
        report = sparch.export(model, folder, **options)
        sides = features(report, users), features(report, items)
        assert_factoring_agrees(model, folder, *sides, COUNTS, **options)
    with serve("--model", folder) as server, sparch.Client(server.target) as client:
        reply = predict(client, folder, report, users, items)
        assert list(eval(report.example_call, {"client": client, "sparch": sparch})) == list(reply)
    with torch.no_grad():
        assert_scores(reply, model.eval()(*arguments(whole)))
    return report
