"""What clients do about a replica that is frozen, that is only slow, or that refuses."""

import asyncio
import contextlib
import json
import math
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import grpc
import redis_cluster
from loopback import freeze, wait_until
from programs import BIN, channel, run, serve, write_stamped_model
from programs import sparch as cli
from stored_models import request_for, weights_of, write_model

import sparch
from sparch import _calls
from sparch._protos import message


@contextlib.contextmanager
def frozen(process):
    freeze(process)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


@contextlib.contextmanager
def predictor(kind, target, **options):
    """Gives the `predict` of a blocking or an asyncio client, as a function that blocks."""
    if kind == "blocking":
        with sparch.Client(target, **options) as client:
            yield client.predict
        return
    with asyncio.Runner() as loop:
        client = sparch.AsyncClient(target, **options)
        try:
            yield lambda *arguments, **named: loop.run(client.predict(*arguments, **named))
        finally:
            loop.run(client.close())


def call_until(done, kind, target, model, timeout):
    """Returns how many calls missed their deadlines."""
    missed = 0
    with predictor(kind, target, timeout=timeout) as predict:
        while not done.wait(0.01):
            try:
                predict(model, None, {"f": [1]})
            except sparch.DeadlineExceeded:
                missed += 1
    return missed


def test_clients_leave_a_frozen_replica_and_come_back_when_it_thaws(tmp_path):
    # Each caller has a model of its own, so that the servers' metrics show where its calls go.
    callers = {
        f"{kind}-{form}-{timeout}": (kind, form, timeout)
        for kind in ("blocking", "asyncio", "bench")
        for form in ("list", "name")
        for timeout in (0.5, 600, math.inf)
        if (kind, timeout) != ("bench", math.inf)
    }
    for model in callers:
        write_stamped_model(tmp_path / model / "1", 1)
    done = threading.Event()

    def wait_for_calls(server, count):
        def served():
            metrics = server.metrics()
            return [metrics[f'sparch_requests_total{{code="OK",model="{m}"}}'] for m in callers]

        before = served()
        wait_until(lambda: all(a >= b + count for a, b in zip(served(), before, strict=True)))

    with contextlib.ExitStack() as stack:
        first, second = (
            stack.enter_context(serve("--model-repository", tmp_path, metrics="127.0.0.1:0"))
            for _ in range(2)
        )
        # gRPC treats an ipv4: name as it does a headless service's. %2C is a comma within it.
        targets = {
            "list": f"{first.target},{second.target}",
            "name": f"ipv4:{first.target}%2C{second.target}",
        }
        pool = stack.enter_context(ThreadPoolExecutor(len(callers)))
        missed = {}
        for model, (kind, form, timeout) in callers.items():
            if kind != "bench":
                missed[model] = pool.submit(call_until, done, kind, targets[form], model, timeout)
                continue
            flags = f"--model={model}", f"--timeout={timeout}", f"--target={targets[form]}"
            load = "--seconds=200", "--rate=100", "--concurrency=1", "--candidates=1"
            bench = stack.enter_context(subprocess.Popen([BIN / "sparch", "bench", *flags, *load]))
            stack.callback(bench.kill)
        stack.callback(done.set)

        wait_for_calls(first, 5)
        with frozen(first.process):
            # A caller that missed every other deadline would make only 120 calls in the time.
            wait_for_calls(second, 150)
        wait_for_calls(first, 25)

    for model, count in missed.items():
        assert (count.result() > 0) == (callers[model][2] == 0.5), model


@contextlib.contextmanager
def scripted(predict, real):
    """Has the metadata of a real server, and gRPC's default limits on pings, as release 0.1 has."""
    with channel(real.target) as opened:
        metadata = opened.unary_unary("/sparch.v1.Inference/GetModelMetadata")
        methods = {
            "Predict": grpc.unary_unary_rpc_method_handler(predict),
            "GetModelMetadata": grpc.unary_unary_rpc_method_handler(lambda sent, _: metadata(sent)),
        }
        handler = grpc.method_handlers_generic_handler("sparch.v1.Inference", methods)
        server = grpc.server(ThreadPoolExecutor(8), [handler])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield f"127.0.0.1:{port}"
        finally:
            server.stop(None).wait()


def predict_once(kind, target):
    """Returns the row of id 7 from the model "m"."""
    if kind == "command":
        flags = f"--target={target}", "--model=m", "--output=f", "--timeout=100", "-"
        return json.loads(cli("predict", *flags, stdin=json.dumps(request_for([7]))))["outputs"][
            "f"
        ]
    with predictor(kind, target, timeout=100, retries=0) as predict:
        return predict("m", None, {"f": [7]}, outputs=["f"])["f"].tolist()


def test_a_long_call_is_left_alone_until_its_server_freezes(tmp_path):
    """The calls wait for a paused Redis, for longer than four pings take."""
    kinds, row = ("blocking", "asyncio", "command"), weights_of([7])
    released, strict_calls = threading.Event(), []

    def strict_predict(*_):
        strict_calls.append(1)
        released.wait()
        output = {"name": "f", "type": "TYPE_FP32", "shape": row.shape, "data": row.tobytes()}
        return message("PredictResponse")(outputs=[output]).SerializeToString()

    with contextlib.ExitStack() as stack:
        redis = stack.enter_context(redis_cluster.cluster(masters=0))
        source = write_model(tmp_path / "source", "placement: REDIS")
        cli("import", source, tmp_path / "m", "--redis", redis.addresses)
        config = tmp_path / "m/model.pbtxt"
        config.write_text(config.read_text().replace("store {", "store { redis_timeout_ms: 60000"))
        pool = stack.enter_context(ThreadPoolExecutor(9))
        doomed, slow = (stack.enter_context(serve("--model", tmp_path / "m")) for _ in range(2))
        quick = stack.enter_context(serve("--model", write_model(tmp_path / "ram/m")))
        strict = stack.enter_context(scripted(strict_predict, quick))
        stack.callback(released.set)
        pings = ("grpc.keepalive_time_ms", 500), ("grpc.http2.max_pings_without_data", 0)
        stock = stack.enter_context(channel(slow.target, *pings))

        with frozen(redis.nodes[0].process):
            request = _calls.predict("m", None, {"f": [7]}, outputs=["f"]).request
            stock_call = stock.unary_unary("/sparch.v1.Inference/Predict").future(request)
            staying = [pool.submit(predict_once, kind, strict) for kind in kinds]
            # The command asks the first of its targets for metadata, and the second to predict.
            pair = doomed.target, quick.target
            leaving = [
                pool.submit(predict_once, kind, ",".join(pair[::-1] if kind == "command" else pair))
                for kind in kinds
            ]
            wait_until(lambda: len(strict_calls) == 3 or any(each.done() for each in staying))
            assert not wait(staying + leaving, timeout=4).done
            with frozen(doomed.process):
                assert [each.result() for each in leaving] == [row.tolist()] * 3
        released.set()
        assert [each.result() for each in staying] == [row.tolist()] * 3
        assert len(strict_calls) == 3
        assert stock_call.result().endswith(row.tobytes())


def test_a_scoring_job_ends_with_the_reason_for_its_refusals(tmp_path):
    reasons = iter(["the head is out of memory"])

    def refuse(_, context):
        context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, next(reasons, "it cannot finish in time"))

    with (
        serve("--model", write_stamped_model(tmp_path / "m", 1)) as real,
        scripted(refuse, real) as target,
    ):
        files = "--output", tmp_path / "scores.csv", "--bad-rows", tmp_path / "bad.csv"
        flags = f"--target={target}", "--model=m", "--timeout=1"
        result = run("sparch", "score", "-", *files, *flags, stdin="f\n1\n2\n")
    assert result.returncode == 1
    assert "the head is out of memory" in result.stderr
    assert not any(path.exists() for path in files[1::2])
