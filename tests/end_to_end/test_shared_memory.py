"""Calls through shared memory, from the Python client and from one that registers by hand."""

import asyncio
import contextlib
import fcntl
import mmap
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest
from loopback import freeze, wait_until
from programs import channel, serve, write_stamped_model

import sparch
from sparch import _calls, _regions
from sparch._protos import message

USER = {"history": [3, 17], "interests": {"ids": [4, 9], "weights": [0.5, 2]}}
TWICE = {"w": ["interests", "interests", "item_vec"]}
MIB = 1 << 20


@pytest.fixture(scope="module")
def sharing(model):
    flags = "--enable-shared-memory", "--max-reply-memory", "64MiB", "--max-request-bytes", "2MiB"
    with serve("--model", model, *flags) as server:
        yield server


@pytest.fixture
def client(sharing):
    with sparch.Client(sharing.target, shared_memory=True, retries=0) as opened:
        yield opened
    wait_until(lambda: not regions_of(sharing.process.pid))


def regions_of(pid):
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    spans = (line.split()[0].split("-") for line in lines if "memfd:sparch" in line)
    return [range(int(start, 16), int(end, 16)) for start, end in spans]


def is_shared(array):
    return any(array.ctypes.data in region for region in regions_of("self"))


def pair(client, item, candidates=100):
    return client.predict("ranker", USER, {"item": np.full(candidates, item)})["pair"]


def expected(item, candidates=100):
    return np.tile([11, 11, item + 1, item + 1, *[22.5] * 32], (candidates, 1))


def test_outputs_are_views_of_one_region_that_is_reused(client, sharing):
    for item in range(5):
        outputs = pair(client, item)
        np.testing.assert_array_equal(outputs, expected(item))
        assert is_shared(outputs)
        assert not outputs.flags.writeable
        del outputs
    assert len(regions_of(sharing.process.pid)) == 1


def test_outputs_that_are_kept_never_change(client, sharing):
    kept = [pair(client, item)[1:] for item in range(20)]
    assert len(regions_of(sharing.process.pid)) == 9
    client.close()
    for item, outputs in enumerate(kept):
        np.testing.assert_array_equal(outputs, expected(item)[1:])


def test_a_region_grows_to_fit_its_replies(client):
    first, second = (pair(client, 3, 20_000) for _ in range(2))
    assert (is_shared(first), is_shared(second)) == (False, True)
    np.testing.assert_array_equal(first, expected(3, 20_000))
    np.testing.assert_array_equal(second, first)


def test_calls_do_without_while_the_server_has_no_room(client, monkeypatch):
    monkeypatch.setattr(_regions, "REGISTRATION_TIME", 600)
    # A region for the first reply would take all that the server allows, twice over.
    for candidates in 120_000, 100, 100:
        outputs = client.predict("ranker", USER, {"item": np.full(candidates, 3)}, groups=TWICE)[
            "w"
        ]
        np.testing.assert_array_equal(outputs[-1], [22.5] * 64 + [11, 11, 4, 4])
        assert not is_shared(outputs)


def test_threads_and_asyncio(client, sharing):
    async def with_asyncio():
        async with sparch.AsyncClient(sharing.target, shared_memory=True) as other:
            requests = ({"item": np.full(100, item)} for item in range(20))
            replies = await asyncio.gather(*(other.predict("ranker", USER, r) for r in requests))
            return [reply["pair"] for reply in replies]

    with ThreadPoolExecutor(4) as pool:
        threaded = list(pool.map(lambda item: pair(client, item), range(20)))
    for results in threaded, asyncio.run(with_asyncio()):
        np.testing.assert_array_equal(results, [expected(item) for item in range(20)])


def test_errors_leave_the_region_in_use(client, sharing):
    pair(client, 1)
    regions = regions_of(sharing.process.pid)
    with pytest.raises(sparch.InvalidRequest, match="id 99") as raised:
        pair(client, 99)
    assert raised.value.feature == "item"
    with pytest.raises(sparch.NotFound):
        client.predict("other")
    assert regions_of(sharing.process.pid) == regions
    with pytest.raises(sparch.InvalidRequest, match="--max-request-bytes"):
        pair(client, 1, 200_000)
    np.testing.assert_array_equal(pair(client, 1), expected(1))


def test_a_region_is_given_up_after_a_timeout(client, sharing):
    pair(client, 1)
    freeze(sharing.process)
    try:
        with pytest.raises(sparch.DeadlineExceeded) as raised:
            client.predict("ranker", USER, {"item": [2]}, timeout=0.1)
    finally:
        sharing.process.send_signal(signal.SIGCONT)
    wait_until(lambda: not regions_of(sharing.process.pid))
    np.testing.assert_array_equal(pair(client, 3), expected(3))
    # The error is still alive here, and must not have held the region.
    assert not raised.value.retryable


def test_a_burst_leaves_few_regions_behind(sharing, monkeypatch):
    async def burst():
        async with sparch.AsyncClient(sharing.target, shared_memory=True) as client:
            await asyncio.gather(*(client.predict("ranker", USER, {"item": [1]}) for _ in range(6)))
            await asyncio.to_thread(wait_until, lambda: len(regions_of(sharing.process.pid)) == 2)

    monkeypatch.setattr(_regions, "MAX_IDLE_REGIONS", 2)
    asyncio.run(burst())


def test_a_server_that_restarts_gets_new_regions(model, tmp_path):
    listen = f"unix:{tmp_path}/socket"
    with sparch.Client(listen, shared_memory=True) as client:
        for item in range(2):
            with serve("--model", model, "--enable-shared-memory", listen=listen):
                assert pair(client, item)[0, 2] == item + 1
                assert is_shared(pair(client, item))


def test_a_server_without_it_names_the_flag(server):
    client = sparch.Client(server.target, shared_memory=True)
    with client, pytest.raises(sparch.Error, match="--enable-shared-memory"):
        pair(client, 1)


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (None, "too old"),
        (message("RegionSocket")(name="sparch-test-nobody").SerializeToString(), "on this host"),
        (b"\xff", "not a valid message"),
    ],
)
def test_a_server_that_cannot_share_is_named(answer, words):
    reply = grpc.unary_unary_rpc_method_handler(lambda *_: answer)
    methods = {"GetRegionSocket": reply} if answer else {}
    handler = grpc.method_handlers_generic_handler("sparch.v1.Inference", methods)
    other = grpc.server(ThreadPoolExecutor(1), [handler])
    client = sparch.Client(
        f"127.0.0.1:{other.add_insecure_port('127.0.0.1:0')}", shared_memory=True
    )
    other.start()
    with client, pytest.raises(sparch.Error, match=words):
        pair(client, 1)
    other.stop(None).wait()


class ByHand:
    """Follows inference.proto."""

    def __init__(self, server, stack):
        self.stack, self.channel = stack, stack.enter_context(channel(server.target))
        wire = self.channel.unary_unary("/sparch.v1.Inference/GetRegionSocket")(b"")
        self.offer = message("RegionSocket").FromString(wire)

    def memory(self, size, seals=fcntl.F_SEAL_SHRINK):
        file = os.memfd_create("sparch", os.MFD_ALLOW_SEALING)
        self.stack.callback(os.close, file)
        os.ftruncate(file, size)
        fcntl.fcntl(file, fcntl.F_ADD_SEALS, seals)
        return file

    def connect(self):
        connection = self.stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        connection.connect(f"\0{self.offer.name}")
        return connection

    def register(self, *files, secret=None):
        connection = self.connect()
        socket.send_fds(connection, [secret or self.offer.secret], files)
        return message("RegisteredRegion").FromString(connection.recv(1024))

    def predict(self, region, size):
        request = message("PredictRequest")(shared_memory={"region": region, "size": size})
        wire = self.channel.unary_unary("/sparch.v1.Inference/Predict")(request.SerializeToString())
        return message("PredictResponse").FromString(wire)


@pytest.fixture
def by_hand(sharing):
    with contextlib.ExitStack() as stack:
        yield ByHand(sharing, stack)
    wait_until(lambda: not regions_of(sharing.process.pid))


def test_only_memory_that_cannot_shrink_is_mapped(by_hand, tmp_path):
    (tmp_path / "file").write_bytes(bytes(4096))
    with open(tmp_path / "file", "r+b") as file:
        for files, words in (
            ([by_hand.memory(MIB, fcntl.F_SEAL_GROW)], "F_SEAL_SHRINK"),
            ([file.fileno()], "F_SEAL_SHRINK"),
            ([], "F_SEAL_SHRINK"),
            ([by_hand.memory(MIB, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_WRITE)], "cannot map"),
            ([by_hand.memory(0)], "cannot map"),
            ([by_hand.memory(33 * MIB)], "over the limit of 32"),
        ):
            answer = by_hand.register(*files)
            assert (answer.region, words in answer.error) == (0, True), answer
    assert "secret" in by_hand.register(by_hand.memory(MIB), secret=b"guess").error


def test_a_region_cannot_shrink_and_may_lose_its_pages(by_hand):
    file, request = by_hand.memory(MIB), _calls.predict("ranker", USER, {"item": [7] * 99}).request
    region = by_hand.register(file).region
    with pytest.raises(PermissionError):
        os.ftruncate(file, 0)
    with mmap.mmap(file, MIB) as memory:
        for _ in range(2):
            memory.madvise(mmap.MADV_REMOVE)
            memory[: len(request)] = request
            output = by_hand.predict(region, len(request)).outputs[1]
            values = np.frombuffer(os.pread(file, 99 * 36 * 4, output.shared_memory_offset), "f4")
            np.testing.assert_array_equal(values.reshape(output.shape), expected(7, 99))


def test_a_request_may_change_while_the_server_reads_it(by_hand):
    file, request = by_hand.memory(MIB), _calls.predict("ranker", USER, {"item": [7] * 99}).request
    region, random = by_hand.register(file).region, np.random.default_rng(5)
    with mmap.mmap(file, MIB) as memory, ThreadPoolExecutor(1) as pool:
        for _ in range(100):
            memory[: len(request)] = request
            call = pool.submit(by_hand.predict, region, len(request))
            while not call.done():
                place = random.integers(len(request))
                memory[place] ^= 0x80
                memory[place] = request[place]
            if failure := call.exception():
                assert failure.code().name in ("INVALID_ARGUMENT", "NOT_FOUND")
        memory[: len(request)] = request
        assert list(by_hand.predict(region, len(request)).outputs[1].shape) == [99, 36]


def test_a_request_must_lie_in_a_registered_region(by_hand):
    region = by_hand.register(by_hand.memory(4096)).region
    for number, size, words in (
        (region ^ 1, 10, "not registered"),
        (region, 4097, "does not fit"),
        (region, 2**64 - 1, "--max-request-bytes"),
        (region, 100, "not a valid"),
    ):
        with pytest.raises(grpc.RpcError, match=words):
            by_hand.predict(number, size)


def test_regions_and_silent_connections_are_limited(by_hand, sharing):
    descriptors = Path(f"/proc/{sharing.process.pid}/fd")
    before = len(list(descriptors.iterdir()))
    for _ in range(300):
        by_hand.connect()
    file = by_hand.memory(4096)
    # The server closes the descriptors that it did not ask for.
    answers = [by_hand.register(file, file, file) for _ in range(257)]
    assert len({answer.region for answer in answers[:-1]} - {0}) == 256
    assert "256 regions" in answers[-1].error
    assert len(list(descriptors.iterdir())) < before + 300


def test_regions_make_way_for_a_model(tmp_path):
    write_stamped_model(tmp_path / "models/small/1", 1)
    flags = "--memory-limit", "256MiB", "--poll-interval", 0.1, "--enable-shared-memory"
    flags += "--max-reply-memory", "128MiB"
    with (
        serve("--model-repository", tmp_path / "models", *flags) as server,
        contextlib.ExitStack() as stack,
    ):
        by_hand = ByHand(server, stack)
        assert all(by_hand.register(by_hand.memory(24 * MIB)).region for _ in range(2))
        write_stamped_model(tmp_path / "large/1", 1, rows=200_000)
        (tmp_path / "large").rename(tmp_path / "models/large")
        wait_until(lambda: len(regions_of(server.process.pid)) == 1)
