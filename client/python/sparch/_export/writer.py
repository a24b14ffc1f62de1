"""Writes a model folder or a file, so that it appears whole or not at all."""

import contextlib
import fcntl
import json
import math
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash

from sparch.errors import ExportError

# NumPy and PyTorch have the same names for these.
DTYPES = {
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "uint8": "U8",
    "int32": "I32",
    "int64": "I64",
}


@dataclass(frozen=True)
class Spec:
    shape: tuple[int, ...]
    dtype: Any  # PyTorch's or NumPy's.


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace_once(source: Path, path: Path) -> None:
    """If NFS loses the reply, it sends the call again and reports failure although it succeeded."""
    before = source.stat()
    try:
        source.replace(path)
    except OSError:
        if not (path.exists() and os.path.samestat(before, path.stat())):
            raise


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Raises BlockingIOError if a running process has the lock."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise
        except OSError:
            pass  # The file system has no locks.
        yield
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yields the place for a file or a folder, which replaces `path` only if the block succeeds.

    It removes what a killed attempt to write `path` has left.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".sparch-staging-{xxhash.xxh3_64_hexdigest(os.fsencode(path.name))}-"
    for left in path.parent.glob(f"{prefix}*/new"):
        with contextlib.suppress(OSError), locked(left.parent):
            # After this rename, a writer on another host fails instead of publishing half a folder.
            left.rename(left.with_name("old"))
            shutil.rmtree(left.parent)
    with (
        tempfile.TemporaryDirectory(prefix=prefix, dir=path.parent) as hidden,
        locked(Path(hidden)),
    ):
        staging = Path(hidden, "new")
        yield staging
        for written in [*staging.glob("*"), staging]:
            sync(written)
        replace_once(staging, path)
        sync(path.parent)


def empty_destination(path: Path) -> Path:
    """Resolves the path of a new folder, and checks that the folder would replace nothing."""
    path = path.resolve()
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise ExportError(f"{path} exists, and is not an empty folder")
    if path == Path.cwd():
        raise ExportError(f"{path} is the current folder, which the new one would replace")
    return path


def bytes_of(chunk: Any) -> memoryview:
    """Takes a NumPy array or a PyTorch tensor, which may have a type that NumPy lacks."""
    if not isinstance(chunk, np.ndarray):
        import torch

        chunk = chunk.contiguous().view(-1).view(torch.uint8).numpy()
    return np.ascontiguousarray(chunk).reshape(-1).view(np.uint8).data


def write_chunks(file: BinaryIO, chunks: Iterable[Any], row_bytes: int) -> str:
    """Returns the tensor's checksum, which is the hash of the hashes of its blocks."""
    # A block is as many whole rows as fit in 1 MiB.
    block_bytes = max(2**20 // row_bytes, 1) * row_bytes
    checksum, unhashed = xxhash.xxh3_128(), bytearray()
    for data in map(bytes_of, chunks):
        file.write(data)
        unhashed += data
        while len(unhashed) >= block_bytes:
            checksum.update(xxhash.xxh3_128_digest(unhashed[:block_bytes]))
            del unhashed[:block_bytes]
    if unhashed:
        checksum.update(xxhash.xxh3_128_digest(unhashed))
    return checksum.hexdigest()


class SafetensorsWriter:
    """Writes tensors in chunks. The safetensors library would need each one whole in memory."""

    def __init__(
        self,
        file: BinaryIO,
        specs: Mapping[str, Spec],
        metadata: Mapping[str, str] | None = None,
        least_start: int = 0,
    ) -> None:
        """Writes the header, padded so that the data starts at `least_start` or later."""
        self.file, self.specs = file, specs
        self.ranges, end = {}, 0
        # The widest elements come first, so that every tensor is aligned.
        for name, spec in sorted(specs.items(), key=lambda item: -item[1].dtype.itemsize):
            self.ranges[name] = [end, end := end + math.prod(spec.shape) * spec.dtype.itemsize]
        entries: dict[str, Any] = {
            name: {
                "dtype": DTYPES[str(spec.dtype).removeprefix("torch.")],
                "shape": spec.shape,
                "data_offsets": self.ranges[name],
            }
            for name, spec in specs.items()
        }
        if metadata:
            entries["__metadata__"] = metadata
        header = json.dumps(entries).encode().ljust(least_start - 8)
        header += b" " * (-len(header) % 8)
        file.write(len(header).to_bytes(8, "little") + header)
        self.start = file.tell()

    def write(self, name: str, chunks: Iterable[Any]) -> str:
        """Returns the tensor's checksum."""
        begin, end = self.ranges[name]
        self.file.seek(self.start + begin)
        checksum = write_chunks(self.file, chunks, (end - begin) // self.specs[name].shape[0])
        if self.file.tell() != self.start + end:
            raise ExportError(f"the source of {name} does not have the size that it stated")
        return checksum


def write_vector(file: BinaryIO, name: str, dtype: Any, chunks: Iterable[Any]) -> tuple[str, int]:
    """Writes a safetensors file of one vector, whose length is not known until it ends.

    Returns its checksum and its size in bytes.
    """
    # The header of the longest vector leaves room for the real one.
    start = SafetensorsWriter(file, {name: Spec((2**63,), dtype)}).start
    checksum = write_chunks(file, chunks, dtype.itemsize)
    size = file.tell() - start
    file.seek(0)
    SafetensorsWriter(file, {name: Spec((size // dtype.itemsize,), dtype)}, least_start=start)
    return checksum, size
