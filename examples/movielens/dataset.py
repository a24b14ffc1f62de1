"""Reads MovieLens 100K, as GroupLens ships it (u.data) or in RecBole's form (ml-100k.inter)."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class User:
    occupation: int
    # Films in the order in which they were rated.
    history: list[int] = field(default_factory=list)
    ratings: list[float] = field(default_factory=list)


@dataclass
class Film:
    title: str
    genres: list[int]


@dataclass
class Dataset:
    users: dict[int, User]
    films: dict[int, Film]


def rows(path: Path, separator: str, skip: int = 0) -> list[list[str]]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        text = path.read_text(encoding="latin-1")
    return [line.split(separator) for line in text.split("\n")[skip:] if line.strip()]


def load(folder: Path) -> Dataset:
    if (folder / "u.data").exists():
        ratings = rows(folder / "u.data", "\t")
        people = rows(folder / "u.user", "|")
        films = {
            int(row[0]): Film(row[1], [i for i, flag in enumerate(row[5:]) if flag == "1"])
            for row in rows(folder / "u.item", "|")
        }
    elif (folder / "ml-100k.inter").exists():
        ratings, people, items = (
            rows(folder / f"ml-100k.{kind}", "\t", skip=1) for kind in ("inter", "user", "item")
        )
        genres = sorted({genre for row in items for genre in row[3].split()})
        films = {
            int(row[0]): Film(row[1], [genres.index(genre) for genre in row[3].split()])
            for row in items
        }
    else:
        raise SystemExit(f"{folder} has neither u.data nor ml-100k.inter")

    occupations = sorted({row[3] for row in people})
    users = {int(row[0]): User(occupations.index(row[3])) for row in people}
    for user, film, rating, _ in sorted(ratings, key=lambda row: float(row[3])):
        users[int(user)].history.append(int(film))
        users[int(user)].ratings.append(float(rating))
    return Dataset(users, films)
