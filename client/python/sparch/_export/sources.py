"""Reads checkpoints of every kind. Each source gives a tensor a few rows at a time."""

import abc
import io
import itertools
import math
import os
import pickle
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from sparch._export.writer import Spec
from sparch.errors import ExportError

WRAPPERS = {
    "app", "model", "model_state_dict", "module", "state_dict",
    "_dmp_wrapped_module", "_fsdp_wrapped_module", "_orig_mod",
}  # fmt: skip
# torch.compile holds a module under this name.
COMPILED = "_orig_mod"


class Source(abc.ABC):
    names: Collection[str]  # The keys of its tensors.

    @abc.abstractmethod
    def spec(self, key: str) -> Spec: ...

    @abc.abstractmethod
    def chunks(self, key: str, rows: int) -> Iterator[torch.Tensor]:
        """Yields the tensor on the CPU, in order, in pieces of at most `rows` rows."""

    def read(self, key: str) -> torch.Tensor:
        return torch.cat(list(self.chunks(key, 1 << 20)))


def flatten(state: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in state.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{name}.")
        elif isinstance(value, torch.Tensor):
            yield f"{prefix}{name}", value


class StateDict(Source):
    def __init__(self, state: Mapping[Any, Any]) -> None:
        self.tensors = dict(flatten(state))
        self.names = self.tensors.keys()

    def plain(self, key: str) -> torch.Tensor:
        tensor = self.tensors[key]
        kind = type(tensor).__name__
        if kind in ("ShardedTensor", "DTensor"):
            raise ExportError(
                f"{key} is a {kind}; save it with torch.distributed.checkpoint, and export that"
            )
        # TorchRec wraps INT4 and INT2 rows in tensors that report their width in codes.
        unwrapped: torch.Tensor = tensor.elem if kind in ("UInt4Tensor", "UInt2Tensor") else tensor
        if unwrapped.is_meta:
            raise ExportError(f"{key} is on the meta device; give its weights with checkpoint=")
        return unwrapped.detach()

    def spec(self, key: str) -> Spec:
        return Spec(tuple(self.plain(key).shape), self.plain(key).dtype)

    def chunks(self, key: str, rows: int) -> Iterator[torch.Tensor]:
        return (chunk.cpu() for chunk in torch.split(self.plain(key), rows))


class TorchFile(StateDict):
    """A file from torch.save. It is mapped afresh for each tensor, so that pages do not pile up."""

    def __init__(self, path: Path) -> None:
        self.path = path
        super().__init__(self.load())

    def load(self) -> Mapping[Any, Any]:
        try:
            state = torch.load(self.path, map_location="cpu", mmap=True, weights_only=True)
        except pickle.UnpicklingError:
            raise ValueError(
                "it holds objects other than plain tensors; if you trust it, load it yourself and "
                "give its state_dict as the checkpoint"
            ) from None
        if not isinstance(state, Mapping):
            raise ValueError("it holds no state_dict")
        return state

    def chunks(self, key: str, rows: int) -> Iterator[torch.Tensor]:
        return StateDict(self.load()).chunks(key, rows)


class Safetensors(Source):
    def __init__(self, files: list[Path]) -> None:
        self.files: dict[str, Path] = {}
        self.specs: dict[str, Spec] = {}
        for path in files:
            with self.open(path) as file:
                for key in file.keys():  # noqa: SIM118
                    if self.files.setdefault(key, path) != path:
                        raise ValueError(f"{key} is in both {self.files[key].name} and {path.name}")
                    view = file.get_slice(key)
                    shape = tuple(view.get_shape())
                    dtype = (view[:0] if shape else file.get_tensor(key)).dtype
                    self.specs[key] = Spec(shape, dtype)
        self.names = self.files.keys()

    @staticmethod
    def open(path: Path) -> Any:
        import safetensors

        return safetensors.safe_open(path, framework="pt")

    def spec(self, key: str) -> Spec:
        return self.specs[key]

    def chunks(self, key: str, rows: int) -> Iterator[torch.Tensor]:
        with self.open(self.files[key]) as file:
            view, count = file.get_slice(key), self.specs[key].shape[0]
            yield from (view[first : min(first + rows, count)] for first in range(0, count, rows))


class FileRange(io.RawIOBase):
    """Presents part of an open file as a file of its own."""

    def __init__(self, descriptor: int, start: int, size: int) -> None:
        self.descriptor, self.start, self.size, self.position = descriptor, start, size, 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.position = (0, self.position, self.size)[whence] + offset
        return self.position

    def readinto(self, buffer: Any) -> int:
        view, count = memoryview(buffer).cast("B")[: max(self.size - self.position, 0)], 0
        first = self.start + self.position
        while read := os.preadv(self.descriptor, [view[count:]], first + count):
            count += read
        self.position += count
        return count


class Distributed(Source):
    """A torch.distributed.checkpoint folder. Only the shards being read are in memory."""

    def __init__(self, folder: Path) -> None:
        from torch.distributed.checkpoint.filesystem import FileSystemReader

        self.folder = folder
        metadata: Any = FileSystemReader(folder).read_metadata()
        entries = metadata.state_dict_metadata.items()
        self.tensors = {key: entry for key, entry in entries if hasattr(entry, "chunks")}
        self.names = self.tensors.keys()
        self.storage = {(i.fqn, tuple(i.offset or ())): s for i, s in metadata.storage_data.items()}

    def spec(self, key: str) -> Spec:
        return Spec(tuple(self.tensors[key].size), self.tensors[key].properties.dtype)

    def load_shard(self, key: str, shard: Any) -> torch.Tensor:
        stored = self.storage[key, tuple(shard.offsets)]
        path = self.folder / stored.relative_path
        if getattr(stored, "transform_descriptors", None):
            raise ExportError(f"{path}: {key} is compressed or otherwise transformed")
        try:
            with path.open("rb") as file:
                part: Any = FileRange(file.fileno(), stored.offset, stored.length)
                tensor: torch.Tensor = torch.load(part, map_location="cpu", weights_only=True)
            return tensor.detach().reshape(shard.sizes)
        except Exception as error:
            raise ExportError(f"{path}: cannot read a shard of {key}: {error}") from error

    def chunks(self, key: str, rows: int) -> Iterator[torch.Tensor]:
        shape = self.spec(key).shape
        shards = {tuple(s.offsets): s for s in self.tensors[key].chunks if math.prod(s.sizes)}
        edges = {s.offsets[0] + side for s in shards.values() for side in (0, s.sizes[0])}
        held: dict[tuple[int, ...], torch.Tensor] = {}
        for top, bottom in itertools.pairwise(sorted({0, shape[0], *edges})):
            band = [at for at, s in shards.items() if at[0] <= top < at[0] + s.sizes[0]]
            band.sort(key=lambda at: at[1:])
            ends = list(itertools.accumulate(math.prod(shards[at].sizes[1:]) for at in band))
            if [0, *ends] != [*(sum(at[1:]) for at in band), math.prod(shape[1:])]:
                raise ExportError(f"{self.folder}: shards of {key} do not cover row {top} exactly")
            held = {at: held[at] for at in band if at in held}
            held |= {at: self.load_shard(key, shards[at]) for at in band if at not in held}
            for first in range(top, bottom, rows):
                last = min(first + rows, bottom)
                yield torch.cat([held[at][first - at[0] : last - at[0]] for at in band], -1)


class Combined(Source):
    """Gives the tensors of other sources, each under a key of its own."""

    def __init__(self, places: Mapping[str, tuple[Source, str]]) -> None:
        self.places, self.names = places, places.keys()

    def spec(self, key: str) -> Spec:
        source, own = self.places[key]
        return source.spec(own)

    def chunks(self, key: str, rows: int) -> Iterator[torch.Tensor]:
        source, own = self.places[key]
        return source.chunks(own, rows)


def with_tensors(source: Source, tensors: Mapping[str, torch.Tensor]) -> Source:
    sources = source, StateDict(tensors)
    return Combined({key: (each, key) for each in sources for key in each.names})


def uncompiled_key(key: str) -> str:
    return ".".join(part for part in key.split(".") if part != COMPILED)


def without_inner_compiles(source: Source) -> Source:
    """Drops what torch.compile adds to keys, unless that wraps the whole model, as a prefix."""

    def plain(key: str) -> str:
        outer = [*itertools.takewhile(WRAPPERS.__contains__, parts := key.split("."))]
        return ".".join([*outer, *(part for part in parts[len(outer) :] if part != COMPILED)])

    return Combined({plain(key): (source, key) for key in source.names})


def open_checkpoint(checkpoint: Any) -> Source:
    if isinstance(checkpoint, Mapping):
        return StateDict(checkpoint)
    path = Path(checkpoint)
    try:
        if (path / ".metadata").exists():
            return Distributed(path)
        if path.is_dir():
            if files := sorted(path.glob("*.safetensors")):
                return Safetensors(files)
            raise ValueError("it has neither .metadata nor safetensors files")
        with path.open("rb") as file:
            is_zip = file.read(4) == b"PK\x03\x04"
        return TorchFile(path) if is_zip else Safetensors([path])
    except Exception as error:
        raise ExportError(f"cannot read the checkpoint {path}: {error}") from error


def find_prefix(source: Source, needed: list[list[str]], given: str | None) -> str:
    """Returns the one prefix under which `source` has a name from each list of `needed`.

    It infers only the prefixes that training code wraps a whole model in. Any other prefix could
    belong to another module of the same name, or to optimizer state.
    """
    keys = set(source.names)

    def lacking(prefix: str) -> list[str]:
        return [prefix + names[0] for names in needed if keys.isdisjoint(prefix + n for n in names)]

    prefix = f"{given.removesuffix('.')}." if given else ""
    if not lacking(prefix):
        return prefix
    endings = [f".{name}" for name in needed[0]] if given is None else []
    tried = sorted({k.removesuffix(end) + "." for k in keys for end in endings if k.endswith(end)})
    whole = [other for other in tried if not lacking(other)]
    if len(whole) == 1 and WRAPPERS.issuperset(whole[0].split(".")[:-1]):
        return whole[0]
    if whole:
        raise ExportError(f"the tensors could be under any of {whole}; give the checkpoint prefix")
    missing = min(map(lacking, [prefix, *tried]), key=len)
    raise ExportError(f"the checkpoint has no tensor {missing[0]}; it has {sorted(keys)[:5]}, ...")
