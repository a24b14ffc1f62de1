"""A small TorchRec ranker. The user's history and the candidate share the film table."""

from collections.abc import Sequence

import torch
from dataset import Dataset, User
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.modules.embedding_configs import PoolingType
from torchrec.modules.regroup import KTRegroupAsDict

FILM_DIM = 32
TAG_DIM = 8
USER_FEATURES = ["history", "rated", "occupation"]
GROUPS = {
    "user": ["history", "occupation"],
    "pair": ["history", "rated", "film", "genres", "occupation"],
}


# Unweighted and weighted, with a row per candidate, so with the user's features repeated.
Features = tuple[KeyedJaggedTensor, KeyedJaggedTensor]


def rating_weights(user: User) -> list[float]:
    return [(rating - 3) / len(user.ratings) ** 0.5 for rating in user.ratings]


def request_of(user: User) -> dict[str, object]:
    """Returns the user's features, as a sparch client takes them."""
    rated = {"ids": user.history, "weights": rating_weights(user)}
    return {"history": user.history, "rated": rated, "occupation": user.occupation}


def jagged(
    bags: dict[str, list[list[int]]], weights: list[float] | None = None
) -> KeyedJaggedTensor:
    every_bag = [bag for feature in bags.values() for bag in feature]
    return KeyedJaggedTensor(
        keys=list(bags),
        values=torch.tensor([id_ for bag in every_bag for id_ in bag], dtype=torch.int64),
        lengths=torch.tensor([len(bag) for bag in every_bag]),
        weights=None if weights is None else torch.tensor(weights),
    )


def features(data: Dataset, pairs: Sequence[tuple[User, int]]) -> Features:
    histories = [user.history for user, _ in pairs]
    plain = {
        "history": histories,
        "occupation": [[user.occupation] for user, _ in pairs],
        "film": [[film] for _, film in pairs],
        "genres": [data.films[film].genres for _, film in pairs],
    }
    weights = [weight for user, _ in pairs for weight in rating_weights(user)]
    return jagged(plain), jagged({"rated": histories}, weights)


class SparseArch(nn.Module):
    def __init__(self, data: Dataset) -> None:
        super().__init__()
        films = max(data.films) + 1
        genres = max(genre for film in data.films.values() for genre in film.genres) + 1
        occupations = max(user.occupation for user in data.users.values()) + 1

        def table(
            name: str, rows: int, dim: int, *names: str, mean: bool = False
        ) -> EmbeddingBagConfig:
            pooling = PoolingType.MEAN if mean else PoolingType.SUM
            return EmbeddingBagConfig(rows, dim, name, feature_names=list(names), pooling=pooling)

        self.plain = EmbeddingBagCollection(
            [
                table("films", films, FILM_DIM, "history", "film", mean=True),
                table("occupations", occupations, TAG_DIM, "occupation"),
                table("genres", genres, TAG_DIM, "genres"),
            ]
        )
        self.weighted = EmbeddingBagCollection(
            [table("tastes", films, FILM_DIM, "rated")], is_weighted=True
        )
        self.regroup = KTRegroupAsDict(list(GROUPS.values()), list(GROUPS))

    def forward(
        self, plain: KeyedJaggedTensor, weighted: KeyedJaggedTensor
    ) -> dict[str, torch.Tensor]:
        groups: dict[str, torch.Tensor] = self.regroup([self.plain(plain), self.weighted(weighted)])
        return groups


class Ranker(nn.Module):
    def __init__(self, data: Dataset) -> None:
        super().__init__()
        self.sparse: nn.Module = SparseArch(data)
        self.dense = nn.Sequential(
            nn.Linear(3 * FILM_DIM + 2 * TAG_DIM, 64), nn.ReLU(), nn.Linear(64, 1)
        )

    def forward(self, batch: Features) -> torch.Tensor:
        logits: torch.Tensor = self.dense(self.sparse(*batch)["pair"])
        return logits.squeeze(1)
