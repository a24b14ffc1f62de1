"""Trains the ranker, serves it in FP32 and INT8, and compares every user's reply with TorchRec."""

import argparse
import json
import random
import subprocess
import tempfile
from pathlib import Path

import dataset
import torch
from model import FILM_DIM, GROUPS, TAG_DIM, Ranker, SparseArch, features, rating_weights
from safetensors.torch import save_file
from torchrec.inference.modules import quantize_embeddings

CANDIDATES = 12
DIMS = {"films": FILM_DIM, "tastes": FILM_DIM, "occupations": TAG_DIM, "genres": TAG_DIM}
COLLECTIONS = """
collections {
  name: "user"
  request_only: true
  lookups { feature: "history" table: "films" pooling: MEAN }
  lookups { feature: "rated" table: "tastes" weighted: true }
  lookups { feature: "occupation" table: "occupations" }
}
collections {
  name: "candidate"
  lookups { feature: "film" table: "films" pooling: MEAN }
  lookups { feature: "genres" table: "genres" }
}
"""


def train(data: dataset.Dataset, steps: int) -> Ranker:
    """Learns whether a user gives a film at least four stars, from the ratings before it."""
    ranker = Ranker(data)
    optimizer = torch.optim.Adam(ranker.parameters(), lr=0.005)
    events = [(user, i) for user in data.users.values() for i in range(len(user.history))]
    losses = []
    for _ in range(steps):
        batch = random.sample(events, 256)
        pairs = [
            (dataset.User(user.occupation, user.history[:i], user.ratings[:i]), user.history[i])
            for user, i in batch
        ]
        liked = torch.tensor([float(user.ratings[i] >= 4) for user, i in batch])
        loss = torch.binary_cross_entropy_with_logits(ranker(features(data, pairs)), liked).mean()
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        losses.append(loss.item())
    print(f"trained for {steps} steps: loss {losses[0]:.3f} to {sum(losses[-10:]) / 10:.3f}")
    return ranker


def write_model(sparse: SparseArch, folder: Path) -> None:
    """The module's own state_dict, and a config that says how to use it."""
    tensors = {name: tensor.contiguous() for name, tensor in sparse.state_dict().items()}
    config = "format_version: 1\n"
    for name, tensor in tensors.items():
        table = name.split(".")[-2]
        packed = f" format: INT8 dim: {DIMS[table]}" if tensor.dtype == torch.uint8 else ""
        config += f'tables {{ name: "{table}" tensor: "{name}"{packed} }}\n'
    config += COLLECTIONS
    for group, keys in GROUPS.items():
        config += f'groups {{ name: "{group}" keys: {json.dumps(keys)} }}\n'
    folder.mkdir()
    (folder / "model.pbtxt").write_text(config)
    save_file(tensors, folder / "tables.safetensors")


def as_json(data: dataset.Dataset, user: dataset.User, films: list[int]) -> dict[str, object]:
    return {
        "request": {
            "history": user.history,
            "rated": {"ids": user.history, "weights": rating_weights(user)},
            "occupation": user.occupation,
        },
        "candidates": [{"film": film, "genres": data.films[film].genres} for film in films],
    }


def predict(folder: Path, requests: list[dict[str, object]]) -> dict[str, torch.Tensor]:
    """Starts a server, and sends it all requests in one RPC."""
    target = f"unix:{folder}.socket"
    serve = ["sparch-server", "--model", str(folder), "--listen", target, "--metrics-listen", "off"]
    with subprocess.Popen(serve, stderr=subprocess.PIPE, text=True) as server:
        try:
            log = ""
            for line in server.stderr or ():
                log += line
                if "serving gRPC" in line:
                    break
            else:
                raise SystemExit(log)
            call = ["sparch", "predict", "--target", target, "--model", folder.name, "-"]
            reply = subprocess.check_output(call, input=json.dumps(requests), text=True)
        finally:
            server.terminate()
    return {name: torch.tensor(rows) for name, rows in json.loads(reply)["outputs"].items()}


def compare(data: dataset.Dataset, sparse: SparseArch, folder: Path, largest_weight: float) -> None:
    write_model(sparse, folder)
    asked = [(user, random.sample(list(data.films), CANDIDATES)) for user in data.users.values()]
    served = predict(folder, [as_json(data, user, films) for user, films in asked])

    worst = 0.0
    for index, (user, films) in enumerate(asked):
        expected = sparse(features(data, [(user, film) for film in films]))
        pair = served["pair"][index * CANDIDATES : (index + 1) * CANDIDATES]
        difference = max(
            float((served["user"][index] - expected["user"]).abs().max()),
            float((pair - expected["pair"]).abs().max()),
        )
        # On either side a term, at most three times the largest weight, is rounded twice a row.
        magnitude = 3 * largest_weight * max(6, sum(map(abs, rating_weights(user))))
        if not difference <= 2 * (2 * len(user.history) + 3) * 2**-24 * magnitude:
            raise SystemExit(f"{folder.name}: user {index} differs from TorchRec by {difference}")
        worst = max(worst, difference)
    print(f"{folder.name}: {len(asked)} users match TorchRec; largest difference {worst:.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="MovieLens 100K")
    parser.add_argument("--steps", type=int, default=300)
    arguments = parser.parse_args()
    random.seed(1)
    torch.manual_seed(1)

    data = dataset.load(arguments.folder)
    sparse = train(data, arguments.steps).sparse
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        largest = max(float(weight.abs().max()) for weight in sparse.parameters())
        compare(data, sparse, Path(scratch, "fp32"), largest)
        quantised = quantize_embeddings(sparse, dtype=torch.qint8, inplace=False)
        compare(data, quantised, Path(scratch, "int8"), largest)


if __name__ == "__main__":
    main()
