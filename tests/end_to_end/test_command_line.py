import json
import re
import socket

import numpy as np
import pytest
from programs import ROOT, documented_request, run, serve, sparch

USER = [22.5] * 32
PAIR = [[11, 11, item, item, *USER] for item in (8, 22, 0)]


def test_the_documented_request_on_the_documented_model(server):
    assert server.predict("ranker", documented_request()) == {
        "model": "ranker",
        "version": 1,
        "outputs": {"user": [USER], "pair": PAIR},
    }


def test_a_list_is_several_requests(server):
    outputs = server.predict("ranker", [documented_request(), {}, documented_request()])["outputs"]
    assert outputs == {"user": [USER, [0] * 32, USER], "pair": PAIR + PAIR}


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_chosen_outputs(server, precision):
    flags = ["--output", "user", "--group", "twice=item_vec,item_vec", "--output-type", precision]
    outputs = server.predict("ranker", documented_request(), *flags)["outputs"]
    assert outputs == {"user": [USER], "twice": [row[:4] * 2 for row in PAIR]}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"request": {"history": 1, "interests": []}, "candidates": [{}]}', '"item" is missing'),
        ('{"request": {"history": 20, "interests": []}}', 'INVALID_ARGUMENT: feature "history"'),
        ('{"request": {"history": 1, "interests": [1]}}', '"interests": it is weighted'),
        ('{"request": {"history": [1,', "line 1, column 28"),
    ],
)
def test_bad_requests_fail_with_their_cause(server, text, words):
    result = run(
        "sparch", "predict", "--target", server.target, "--model", "ranker", "-", stdin=text
    )
    assert (result.returncode, result.stdout) == (1, "")
    assert words in result.stderr


def test_request_files_as_editors_save_them(server, tmp_path):
    text = json.dumps(documented_request(), indent=1).replace("\n", "\r\n")
    path = tmp_path / "request.json"
    command = ["predict", "--target", server.target, "--model", "ranker", path]
    path.write_bytes(text.encode("utf-8-sig"))
    assert json.loads(sparch(*command))["outputs"]["pair"] == PAIR
    path.write_bytes(text.encode("utf-16"))
    assert "request.json: it is UTF-16" in run("sparch", *command).stderr


def test_loopback_calls_ignore_a_proxy(server, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent_proxy:
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{silent_proxy.getsockname()[1]}")
        for name in ("no_proxy", "no_grpc_proxy"):
            monkeypatch.delenv(name, raising=False)
        assert "model ranker" in sparch("inspect", "--target", server.target, "--timeout", 5)


def test_a_missing_server_is_named(tmp_path):
    result = run("sparch", "inspect", "--target", f"unix:{tmp_path}/nobody")
    assert result.returncode == 1
    assert f"server unix:{tmp_path}/nobody" in result.stderr


def test_inspect_says_the_same_of_a_folder_and_a_server(server, model):
    text = sparch("inspect", model)
    assert text == sparch("inspect", "--target", server.target).replace(", version 1", "")
    rows = [" ".join(line.split()) for line in text.splitlines()]
    assert "topics INT4 20 32 20 400 B REJECT no" in rows
    pair = rows.index("pair group yes candidate 36")
    assert rows[pair + 1 : pair + 3] == ["item_vec [0, 4)", "interests [4, 36)"]
    assert json.loads(sparch("inspect", "--json", model))["outputs"][0]["request_only"]


@pytest.mark.parametrize(
    ("workload", "shapes"),
    [
        ("ranking", {"user": (1, 1728), "candidate": (3, 1728)}),
        ("dlrm-v2", {"candidate": (3, 3328)}),
        ("wide", {"user": (1, 20180), "candidate": (3, 12600)}),
        ("sequence", {"candidate": (3, 512), "history": (1000, 512), "history.lengths": (1,)}),
    ],
)
def test_synthetic_models_serve_their_own_request(tmp_path, workload, shapes):
    folder = tmp_path / workload
    sparch("synth", workload, folder, "--scale", 0.001, "--candidates", 3)
    with serve("--model", folder) as server:
        reply = server.predict(workload, json.loads((folder / "request.json").read_text()))
    assert {name: np.shape(rows) for name, rows in reply["outputs"].items()} == shapes
    assert 0.1 < np.std(reply["outputs"]["candidate"]) < 10


def test_synth_fills_an_empty_folder_in_place(tmp_path):
    inode = tmp_path.stat().st_ino
    sparch("synth", "ranking", tmp_path, "--scale", 0.001)
    assert tmp_path.stat().st_ino == inode
    assert len(list(tmp_path.iterdir())) == 3


def test_synth_overwrites_nothing(model):
    before = sorted(model.iterdir())
    result = run("sparch", "synth", "ranking", model, "--scale", 0.001)
    assert result.returncode == 1
    assert "not an empty folder" in result.stderr
    assert sorted(model.iterdir()) == before


def test_the_server_names_what_stops_it(server, model, tmp_path):
    def refusal(*flags):
        result = run("sparch-server", "--metrics-listen", "off", *flags)
        assert result.returncode == 1
        return result.stderr

    free = ["--listen", "127.0.0.1:0"]
    assert "already in use" in refusal("--model", model, "--listen", server.target)
    assert "model.pbtxt: No such file" in refusal("--model", tmp_path, *free)
    assert 'two model folders are named "ranker"' in refusal(
        "--model", model, "--model", model, *free
    )


def test_every_help_has_an_example_whose_flags_exist():
    listing = run("sparch", "--help").stdout
    commands = [("sparch", name) for name in re.findall(r"^  ([a-z]+) ", listing, re.M)]
    assert len(commands) >= 15
    for command in [*commands, ("sparch-server",)]:
        options, example = run(*command, "--help").stdout.split("Example: ")
        assert example.startswith(" ".join(command))
        assert all(flag in options for flag in re.findall(r"--[a-z0-9-]+", example))


def test_status_names_a_model_that_the_server_lacks(server):
    assert "READY" in sparch("status", "--target", server.target, "--model", "ranker")
    result = run("sparch", "status", "--target", server.target, "--model", "other")
    assert result.returncode == 1
    assert 'is not serving model "other"' in result.stderr


def test_status_ready_fails_unless_the_server_is(server, tmp_path):
    assert run("sparch", "status", "--ready", "--target", server.target).returncode == 0
    for flags, code in ((["ranker"], 0), (["other"], 1), (["ranker", "--model-version", 9], 1)):
        assert (
            run(
                "sparch", "status", "--ready", "--target", server.target, "--model", *flags
            ).returncode
            == code
        )
    (tmp_path / "broken/1").mkdir(parents=True)
    with serve("--model-repository", tmp_path) as other:
        assert run("sparch", "status", "--target", other.target).returncode == 0
        assert "is not ready" in run("sparch", "status", "--ready", "--target", other.target).stderr


def test_the_readme_shows_the_real_reply():
    shown = re.search(
        r"--model (\S+) &\n\$ echo '(.*)' \| sparch (.*)\n(.*\n)", (ROOT / "README.md").read_text()
    )
    with serve("--model", ROOT / shown[1]) as server:
        assert sparch(*shown[3].split(), "--target", server.target, stdin=shown[2]) == shown[4]
