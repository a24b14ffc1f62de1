"""Nothing that a release offered has gone.

Each function here lists one kind of name as this tree offers it, and released/ has the same lists
from the release. Lines are never removed from those files. When a release is made, add its names
with `PYTHONPATH=client/python:tests/support python tests/release/test_names.py`.
"""

import contextlib
import dataclasses
import importlib
import inspect
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
import typing
from pathlib import Path

import grpc
import pytest
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorSet
from loopback import wait_until
from programs import BIN, ENVIRONMENT, LOCAL, ROOT, channel, get, run, serve, sparch

RELEASED = Path(__file__).parent / "released"
FIXTURES = ROOT / "tests/fixtures/format-1"
REQUEST = json.loads((FIXTURES / "expected.json").read_text())["request"]


@contextlib.contextmanager
def server_with_models():
    """Serves a model that takes updates and one on SSD, and yields their repository too."""
    with tempfile.TemporaryDirectory() as folder:
        repository = Path(folder) / "models"
        for name in ("updated", "ssd"):
            shutil.copytree(FIXTURES / name, repository / name / "1")
        flags = "--model-repository", repository, "--enable-admin", "--poll-interval", 0.1
        with serve(*flags, "--device", "cpu", metrics="127.0.0.1:0") as server:
            wait_until(
                lambda: (
                    run("sparch", "status", "--ready", "--target", server.target).returncode == 0
                )
            )
            yield server, repository


def proto_files():
    sources = [path.relative_to(ROOT / "proto") for path in (ROOT / "proto").rglob("*.proto")]
    command = ["protoc", "-I.", "--descriptor_set_out=/dev/stdout", *sources]
    return FileDescriptorSet.FromString(subprocess.check_output(command, cwd=ROOT / "proto")).file


def members_of(scope, messages, enums):
    for enum in enums:
        yield from (f"{scope}.{enum.name}: {value.name} = {value.number}" for value in enum.value)
    for message in messages:
        name = f"{scope}.{message.name}"
        yield name
        for field in message.field:
            kind = field.type_name or FieldDescriptorProto.Type.Name(field.type)[5:].lower()
            label = "repeated " if field.label == field.LABEL_REPEATED else ""
            if field.HasField("oneof_index"):
                oneof = message.oneof_decl[field.oneof_index].name
                label = "optional " if field.proto3_optional else f"oneof {oneof} "
            yield f"{name}: {label}{kind} {field.name} = {field.number}"
        yield from members_of(name, message.nested_type, message.enum_type)


def messages():
    for file in proto_files():
        yield from members_of(file.package, file.message_type, file.enum_type)


def rpcs():
    """Lists those that the server answers, with a reply or with any error but UNIMPLEMENTED."""
    services = [(file.package, service) for file in proto_files() for service in file.service]
    with serve("--model", FIXTURES / "updated") as server, channel(server.target) as opened:
        for package, service in services:
            for method in service.method:
                path = f"/{package}.{service.name}/{method.name}"
                try:
                    next(opened.unary_stream(path)(b"", timeout=60))
                except grpc.RpcError as error:
                    if error.code() == grpc.StatusCode.UNIMPLEMENTED:
                        continue
                stream = "stream " if method.server_streaming else ""
                yield f"{path}({method.input_type}) returns {stream}{method.output_type}"


def flags_in(command, text):
    for names, rest in re.findall(r"^  (-[\w-]+(?:, ?-[\w-]+)*)(.*)", text, re.M):
        choices = re.match(r" \w+:\{(.*?)\}", rest)
        for name in re.split(", ?", names):
            yield f"{command} {name}"
            if choices:
                yield from (f"{command} {name} {choice}" for choice in choices[1].split(","))


def command_line():
    yield from flags_in("sparch-server", run("sparch-server", "--help").stdout)
    text = sparch("--help")
    yield from flags_in("sparch", text)
    for command in re.findall(r"^  ([a-z][\w-]*) ", text, re.M):
        yield from flags_in(f"sparch {command}", sparch(command, "--help"))
    workloads = re.search(r"WORKLOAD \w+:\{(.*?)\}", sparch("synth", "--help"))[1]
    yield from (f"sparch synth {name}" for name in workloads.split(","))
    project = tomllib.loads((ROOT / "client/python/pyproject.toml").read_text())["project"]
    for name, entry in project["scripts"].items():
        module, function = entry.split(":")
        command = [sys.executable, "-c", f"import {module}; {module}.{function}()", "--help"]
        yield from flags_in(name, subprocess.check_output(command, env=ENVIRONMENT, text=True))


def fields_of(path, value):
    yield path
    if isinstance(value, dict):
        # The keys of "errors" are the status codes that a load test happened to get.
        for key, inner in {} if path.endswith(".errors") else value.items():
            yield from fields_of(f"{path}.{key}", inner)
    elif isinstance(value, list):
        for item in value:
            yield from fields_of(f"{path}[]", item)
    elif value is not None:
        yield f"{path} is a " + {str: "string", bool: "boolean"}.get(type(value), "number")


def first_log_line():
    command = [BIN / "sparch-server", *LOCAL, "--model", FIXTURES / "ssd", "--log-format", "json"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = json.loads(process.stderr.readline())
        finally:
            process.kill()
    return json.dumps({key: line[key] for key in line.keys() & {"time", "level", "message"}})


def json_fields():
    with server_with_models() as (server, repository):
        folder, home = repository / "updated/1", repository.parent
        remote = "--target", server.target, "--model", "updated"
        rows = [{"topic": [1], "topic.weights": [1], "item": item} for item in (3, "bad")]
        (home / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        (home / "request.json").write_text(json.dumps(REQUEST))
        bench = "bench", *remote, "--json", "--requests", home / "request.json", "--seconds", 0.05
        score = "score", home / "rows.jsonl", "--model-dir", folder, "--output", home / "out.jsonl"
        sparch(*score, "--bad-rows", home / "bad.jsonl")
        printed = {
            "predict": sparch("predict", *remote, home / "request.json"),
            "inspect": sparch("inspect", *remote, "--json"),
            "inspect DIR": sparch("inspect", repository / "ssd/1", "--json"),
            "status": sparch("status", *remote, "--json"),
            "plan": sparch("plan", folder, "--json", "--gpu-memory", "1GiB", "--ram", "1GiB"),
            "rows": sparch("rows", folder, "--table", "items", 2**40),
            "rows --part state": sparch(
                "rows", folder, "--table", "items", "--part", "state", "--hex", 2**40
            ),
            "score --bad-rows": (home / "bad.jsonl").read_text(),
            "bench": sparch(*bench, "--rate", 200),
            "bench --p99": sparch(*bench, "--p99", 1000),
            "load": sparch("load", *remote, "--json"),
            "unload": sparch("unload", *remote, "--json"),
            "sparch-server's log": first_log_line(),
        }
    for command, text in printed.items():
        yield from fields_of(f"{command}: ", json.loads(text.splitlines()[0]))


def metrics():
    with server_with_models() as (server, repository):
        for name in ("updated", "ssd"):
            server.predict(name, REQUEST)
        # Update 3 is missing, so this one is blocked.
        updates = repository / "updated/1/updates"
        os.link(updates / "2.safetensors", updates / "4.safetensors")
        wait_until(lambda: "sparch_update_blocked{" in get(server.metrics_url))
        text = get(server.metrics_url)
    for name, kind in re.findall(r"^# TYPE (sparch_\w+) (\w+)", text, re.M):
        yield f"{name} is a {kind}"
    for name, labels in re.findall(r"^(sparch_\w+)\{(.*)\}", text, re.M):
        for label, value in re.findall(r'(\w+)="(.*?)"', labels):
            of_the_model = label in ("model", "version", "table", "feature")
            yield f"{name} {label}" + ("" if of_the_model else f"={value}")


def scripts():
    paths = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/README.md")]
    pages = "".join(path.read_text() for path in paths)
    named = set(re.findall(r"(?:scripts|benchmarks|examples|\.ci)/[\w/-]+", pages))
    named |= set(released("scripts"))
    return [name for name in named if (ROOT / name).is_file() and os.access(ROOT / name, os.X_OK)]


def arguments_of(name, function):
    yield f"{name} is a " + ("coroutine" if inspect.iscoroutinefunction(function) else "function")
    for position, argument in enumerate(inspect.signature(function).parameters.values()):
        if argument.name == "self":
            continue
        if argument.kind is argument.VAR_POSITIONAL:
            yield f"{name} takes any number of arguments"
            continue
        yield f"{name} takes {argument.name}"
        if argument.kind is argument.POSITIONAL_OR_KEYWORD:
            yield f"{name} takes {argument.name} at position {position}"
        if argument.default is not argument.empty:
            yield f"{name} takes {argument.name}={argument.default!r}"


def python_members(name, value):
    yield name
    if inspect.isfunction(value):
        yield from arguments_of(name, value)
    if not inspect.isclass(value):
        return
    for base in value.__mro__[1:-1]:
        if base.__module__ in ("builtins", "sparch.errors", "torch.nn.modules.module"):
            yield f"{name} is a {base.__name__}"
    if dataclasses.is_dataclass(value):
        yield f"{name} is a dataclass"
    special = "__init__", "__enter__", "__exit__", "__aenter__", "__aexit__"
    for own in (base for base in value.__mro__ if base.__module__.startswith("sparch")):
        for member in [*inspect.get_annotations(own), *vars(own)]:
            if member in special:
                yield f"{name}.{member}"
            if member == "__init__" or not member.startswith("_"):
                yield from python_members(f"{name}.{member}", getattr(value, member, None))


def python_names():
    package, errors = map(importlib.import_module, ["sparch", "sparch.errors"])
    for name in package.__all__:
        yield from python_members(f"sparch.{name}", getattr(package, name))
    yield from (f"sparch.errors.{name}" for name in vars(errors) if name in package.__all__)
    project = tomllib.loads((ROOT / "client/python/pyproject.toml").read_text())["project"]
    yield from (f"{project['name']}[{extra}]" for extra in project["optional-dependencies"])


def python_names_that_need_torch():
    pytest.importorskip("torch")
    package, modules = map(importlib.import_module, ["sparch", "sparch.torch"])
    for name in ("export", "export_checkpoint", "update_from_checkpoints", "update_from_module"):
        function = getattr(package, name)
        yield from python_members(f"sparch.{name}", function)
        report = typing.get_type_hints(function)["return"]
        yield from (f"sparch.{name}().{field.name}" for field in dataclasses.fields(report))
    for name in ("RemoteSparseArch", "Embeddings"):
        yield from python_members(f"sparch.torch.{name}", getattr(modules, name))


LISTS = [
    command_line,
    json_fields,
    messages,
    metrics,
    python_names,
    python_names_that_need_torch,
    rpcs,
    scripts,
]


def released(kind):
    return (RELEASED / f"{kind}.txt").read_text().splitlines()


@pytest.mark.parametrize("offered", LISTS)
def test_nothing_has_gone(offered):
    promised = set(released(offered.__name__))
    assert promised
    assert sorted(promised - set(offered())) == []


if __name__ == "__main__":
    for offered in LISTS:
        path = RELEASED / f"{offered.__name__}.txt"
        path.touch()
        lines = sorted({*released(offered.__name__), *offered()})
        path.write_text("".join(f"{line}\n" for line in lines))
