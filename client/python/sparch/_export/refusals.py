"""Turns a failure inside a model into a refusal that names the user's line and a way out."""

import contextlib
import linecache
import re
import sys
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType

import torch

from sparch.errors import ExportError

LIBRARIES = {"fbgemm_gpu", "onnx_ir", "onnxscript", "sparch", "torch", *sys.stdlib_module_names}
FOLDERS = tuple(f"{folder}/" for folder in (Path(torch.__file__).parent, Path(__file__).parents[1]))
# The first key that occurs in an error, or in its line, gives the way out.
WAYS_OUT = {
    "pack_padded_sequence": "Run the layer on the padded batch, and gather its output at each "
    "row's length.",
    "data-dependent": "A graph cannot branch on a tensor's values, or take a size from them. Use "
    "torch.where, or a fixed size.",
    "specialized": "len(x) and int(x.size(0)) fix the number of rows, where x.size(0) does not.",
    "numpy": "Use PyTorch's operators instead of NumPy's.",
}
REWRITE = "Write it with other operators, or compute it in the caller and make it an input."


def is_users(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] not in LIBRARIES


def describe(file: str, number: int) -> str:
    return f"\n  at {file}:{number}: {linecache.getline(file, number).strip()}"


def first_users_line(frames: Iterable[tuple[FrameType, int]]) -> str:
    found = (describe(frame.f_code.co_filename, n) for frame, n in frames if is_users(frame))
    return next(found, "")


def current_line() -> str:
    """Returns the user's innermost line that is running, ready to be appended to a message."""
    return first_users_line(traceback.walk_stack(sys._getframe()))


def line_in(stack_trace: str) -> str:
    """Does the same for the stack trace that PyTorch keeps with a node of a graph."""
    places = re.findall(r'File "(.*)", line (\d+)', stack_trace)[::-1]
    return next((describe(file, int(n)) for file, n in places if not file.startswith(FOLDERS)), "")


def causes_of(error: BaseException) -> list[BaseException]:
    return [error, *(causes_of(error.__cause__) if error.__cause__ else [])]


def refusal(what: str, error: BaseException, line: str = "", way_out: str = "") -> ExportError:
    """`line` is for an error that no line of the user's has raised."""
    cause = causes_of(error)[-1]
    frames = [*traceback.walk_tb(cause.__traceback__)][::-1]
    line = first_users_line(frames) or line
    if isinstance(cause, ExportError):
        return ExportError(f"{cause}{line if line not in str(cause) else ''}")
    called = [
        f.f_code.co_name for f, _ in frames[: [*map(is_users, dict(frames)), True].index(True)]
    ]
    clues = " ".join([str(cause), line, *called])
    way_out = next((way for clue, way in WAYS_OUT.items() if clue in clues), way_out)
    summary = next(iter(str(cause).strip().splitlines()), "")
    return ExportError(f"{what}: {type(cause).__name__}: {summary}{line}\n{way_out}".strip())


@contextlib.contextmanager
def refusing(what: str, way_out: str = "") -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise refusal(what, error, way_out=way_out) from error
