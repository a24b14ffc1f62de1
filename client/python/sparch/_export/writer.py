"""Writes a model folder or a file, so that it appears whole or not at all."""

import contextlib
import fcntl
import json
import math
import os
import shutil
import tempfile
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
        """Returns the tensor's checksum, which is the hash of the hashes of its blocks."""
        begin, end = self.ranges[name]
        # A block is as many whole rows as fit in 1 MiB.
        row_bytes = (end - begin) // self.specs[name].shape[0]
        block_bytes = max(2**20 // row_bytes, 1) * row_bytes
        checksum, unhashed = xxhash.xxh3_128(), bytearray()
        self.file.seek(self.start + begin)
        for chunk in chunks:
            data = chunk.contiguous().view(-1).view(torch.uint8).numpy().data
            self.file.write(data)
            unhashed += data
            while len(unhashed) >= block_bytes:
                checksum.update(xxhash.xxh3_128_digest(unhashed[:block_bytes]))
                del unhashed[:block_bytes]
        if unhashed:
            checksum.update(xxhash.xxh3_128_digest(unhashed))
        if self.file.tell() != self.start + end:
            raise ExportError(f"the source of {name} does not have the size that it stated")
        return checksum.hexdigest()
