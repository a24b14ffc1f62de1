"""Writes a model folder or a file, so that it appears whole or not at all."""

import contextlib
import json
import math
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import torch
import xxhash

from sparch._export.sources import Spec
from sparch.errors import ExportError

DTYPES = {
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.uint8: "U8",
    torch.int64: "I64",
}


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def staged_folder(path: Path) -> Iterator[Path]:
    """Yields a folder that is renamed to `path` if the block succeeds, and removed if not."""
    path = path.resolve()
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise ExportError(f"{path} exists, and is not an empty folder")
    if path == Path.cwd():
        raise ExportError(f"{path} is the current folder, which the new one would replace")
    staging = path.with_name(f".sparch-staging-{uuid.uuid4().hex}")
    staging.mkdir(parents=True)
    try:
        yield staging
        for written in [*staging.iterdir(), staging]:
            sync(written)
        staging.rename(path)
        sync(path.parent)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


@contextlib.contextmanager
def staged_file(path: Path) -> Iterator[BinaryIO]:
    """Yields a file that replaces `path` if the block succeeds, and is removed if not."""
    path.parent.mkdir(parents=True, exist_ok=True)
    staging = path.with_name(f".sparch-staging-{uuid.uuid4().hex}")
    try:
        with staging.open("wb") as file:
            yield file
        sync(staging)
        staging.replace(path)
        sync(path.parent)
    finally:
        staging.unlink(missing_ok=True)


class Checksum:
    """Hashes the hashes of a tensor's blocks. A block is as many whole rows as fit in 1 MiB."""

    def __init__(self, row_bytes: int) -> None:
        self.block_bytes = self.room = max(2**20 // row_bytes, 1) * row_bytes
        self.block, self.whole = xxhash.xxh3_128(), xxhash.xxh3_128()

    def update(self, data: memoryview) -> None:
        while data:
            part, data = data[: self.room], data[self.room :]
            self.block.update(part)
            self.room -= len(part)
            if self.room == 0:
                self.end_block()

    def end_block(self) -> None:
        self.whole.update(self.block.digest())
        self.block.reset()
        self.room = self.block_bytes

    def finish(self) -> str:
        if self.room < self.block_bytes:
            self.end_block()
        return self.whole.hexdigest()


class SafetensorsWriter:
    """Writes tensors in chunks. The safetensors library would need each one whole in memory."""

    def __init__(
        self, file: BinaryIO, specs: Mapping[str, Spec], metadata: Mapping[str, str] | None = None
    ) -> None:
        self.file, self.specs = file, specs
        self.ranges, end = {}, 0
        # The widest elements come first, so that every tensor is aligned.
        for name, spec in sorted(specs.items(), key=lambda item: -item[1].dtype.itemsize):
            self.ranges[name] = [end, end := end + math.prod(spec.shape) * spec.dtype.itemsize]
        entries: dict[str, Any] = {
            name: {"dtype": DTYPES[s.dtype], "shape": s.shape, "data_offsets": self.ranges[name]}
            for name, s in specs.items()
        }
        if metadata:
            entries["__metadata__"] = metadata
        header = json.dumps(entries).encode()
        header += b" " * (-len(header) % 8)
        file.write(len(header).to_bytes(8, "little") + header)
        self.start = file.tell()

    def write(self, name: str, chunks: Iterable[torch.Tensor]) -> str:
        """Returns the tensor's checksum."""
        begin, end = self.ranges[name]
        checksum = Checksum((end - begin) // self.specs[name].shape[0])
        self.file.seek(self.start + begin)
        for chunk in chunks:
            data = chunk.contiguous().view(-1).view(torch.uint8).numpy().data
            checksum.update(data)
            self.file.write(data)
        if self.file.tell() != self.start + end:
            raise ExportError(f"the source of {name} does not have the size that it stated")
        return checksum.finish()
