"""Trains a ranker, exports it, serves it, and ranks films with it."""

import argparse
import contextlib
import copy
import random
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import dataset
import torch
from model import USER_FEATURES, Ranker, features, rating_weights
from torchrec.inference.modules import quantize_embeddings

import sparch
from sparch.torch import RemoteSparseArch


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


@contextlib.contextmanager
def serve(*folders: Path) -> Iterator[sparch.Client]:
    target = f"unix:{folders[0]}.socket"
    command = ["sparch-server", "--listen", target, "--metrics-listen", "off"]
    with subprocess.Popen([*command, *(f"--model={folder}" for folder in folders)]) as server:
        try:
            # The client retries until the server is up.
            with sparch.Client(target, retries=20) as client:
                yield client
        finally:
            server.terminate()


def top_ten(data: dataset.Dataset, ranker: Ranker, user: dataset.User) -> list[str]:
    unseen = sorted(set(data.films) - set(user.history))
    scores = ranker(features(data, [(user, film) for film in unseen]))
    return [data.films[unseen[index]].title for index in scores.topk(10).indices]


def compare(
    data: dataset.Dataset, local: torch.nn.Module, remote: RemoteSparseArch, largest_weight: float
) -> None:
    """Checks every user's embeddings, with a few candidates each, against TorchRec's."""
    worst = 0.0
    for number, user in data.users.items():
        batch = features(data, [(user, film) for film in random.sample(list(data.films), 12)])
        expected, served = local(*batch), remote(*batch)
        difference = max(float((served[name] - expected[name]).abs().max()) for name in expected)
        # On either side a term, at most three times the largest weight, is rounded twice a row.
        magnitude = 3 * largest_weight * max(6, sum(map(abs, rating_weights(user))))
        if not difference <= 2 * (2 * len(user.history) + 3) * 2**-24 * magnitude:
            raise SystemExit(f"{remote}: user {number} differs from TorchRec by {difference}")
        worst = max(worst, difference)
    name = remote.metadata.model
    print(f"{name}: {len(data.users)} users match TorchRec; largest difference {worst:.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Example: examples/movielens/run path/to/ml-100k --user 7"
    )
    parser.add_argument("folder", type=Path, help="MovieLens 100K")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--user", type=int, default=1, help="whose top ten to show")
    arguments = parser.parse_args()
    random.seed(1)
    torch.manual_seed(1)
    data = dataset.load(arguments.folder)
    if arguments.user not in data.users:
        parser.error(f"there is no user {arguments.user}")

    ranker = train(data, arguments.steps).requires_grad_(False)
    with tempfile.TemporaryDirectory() as scratch:
        fp32, int8 = Path(scratch, "fp32"), Path(scratch, "int8")
        print(sparch.export(ranker, fp32, request_only=USER_FEATURES))
        print(sparch.export(ranker, int8, request_only=USER_FEATURES, quantize="int8"), flush=True)

        with serve(fp32, int8) as client:
            served = copy.deepcopy(ranker)
            served.sparse = remote = RemoteSparseArch(client, "fp32")
            films = top_ten(data, served, data.users[arguments.user])
            print(*(f"{rank:2}. {title}" for rank, title in enumerate(films, 1)), sep="\n")
            if films != top_ten(data, ranker, data.users[arguments.user]):
                raise SystemExit("the PyTorch model ranks them differently")
            print("the top ten equal the PyTorch model's")

            largest = max(float(weight.abs().max()) for weight in ranker.sparse.parameters())
            compare(data, ranker.sparse, remote, largest)
            quantised = quantize_embeddings(ranker.sparse, dtype=torch.qint8, inplace=False)
            compare(data, quantised, RemoteSparseArch(client, "int8"), largest)


if __name__ == "__main__":
    main()
