"""Exports a model that takes plain tensors, serves it, and compares its scores with PyTorch's."""

import torch
from programs import serve

import sparch

COUNTS = [5, 0, 1, 40]


def padded(rows, length, limit, padding=0):
    """Histories of every length from 1 up, padded at the end."""
    real = torch.arange(length) <= torch.randint(length, (rows, 1))
    return torch.randint(1, limit, (rows, length)).where(real, padding)


def predict(client, folder, report, users, items, counts=COUNTS):
    """Sends each tensor as the report says."""

    def side(tensors):
        matrices = {n: t.reshape(len(t), -1) for n, t in tensors.items() if n in report.inputs}
        return {
            name: sparch.Dense(matrix) if report.inputs[name].dense else matrix.long()
            for name, matrix in matrices.items()
        }

    return client.predict(folder.name, side(users), side(items), counts=counts)


def draw(make, request_only):
    """Returns request-only inputs, per-candidate ones, and all of them as the model takes them."""
    users = {name: t for name, t in make(len(COUNTS)).items() if name in request_only}
    items = {name: t for name, t in make(sum(COUNTS)).items() if name not in request_only}
    repeated = {name: t.repeat_interleave(torch.tensor(COUNTS), 0) for name, t in users.items()}
    return users, items, repeated | items


def assert_serves(
    model, folder, make, request_only=(), arguments=lambda named: (named,), **options
):
    """`make` returns some random rows by name, and `arguments` turns those into forward's."""
    example = arguments(make(6))
    report = sparch.export(
        model, folder, example_inputs=example, request_only=request_only, **options
    )
    users, items, whole = draw(make, request_only)
    with serve("--model", folder) as server, sparch.Client(server.target) as client:
        reply = predict(client, folder, report, users, items)
        assert list(eval(report.example_call, {"client": client, "sparch": sparch})) == list(reply)
    with torch.no_grad():
        expected = model.eval()(*arguments(whole))
    for name, values in (expected if isinstance(expected, dict) else {"score": expected}).items():
        # Scores that hardly vary would hide a wrong input.
        assert values.std(0).max() > 1e-3, name
        actual = torch.tensor(reply[name])
        torch.testing.assert_close(
            actual, values.float(), rtol=1e-4, atol=1e-5, msg=lambda m, n=name: f"{n}: {m}"
        )
    return report
