"""The queue, and what a real socket shows of streaming."""

import http.client
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from scope_flwr.serving.app import make_app
from scope_flwr.serving.batching import Batcher
from scope_flwr.serving.limits import Limits
from tests.helpers import wait_for
from tests.serving.helpers import images, listening


def test_a_lone_request_starts_at_once_and_those_behind_it_share_passes():
    started, go_on, batches = threading.Event(), threading.Event(), []

    def work(items):
        batches.append(items)
        started.set()
        go_on.wait()
        return [1 / item for item in items]

    batcher = Batcher(work, size=3)
    first = batcher.submit([1])
    assert started.wait(60)
    futures = [batcher.submit(items) for items in ([2], [9], [4, 5], [1, 1, 1, 0], [8])]
    futures[1].cancel()
    go_on.set()
    assert futures[4].result() == [0.125]
    assert batches == [[1], [2, 4, 5], [1, 1, 1, 0], [8]]
    assert [first.result(), futures[0].result(), futures[2].result()] == [[1], [0.5], [0.25, 0.2]]
    with pytest.raises(ZeroDivisionError):
        futures[3].result()


def test_32_callers_each_get_their_own_answer(untouched_site, client):
    files = images(64)
    with listening(make_app(untouched_site)) as port, httpx.Client(trust_env=False) as web:

        def answer(n):
            address = f"http://127.0.0.1:{port}/predict?name={n}"
            return web.post(address, content=files[n], timeout=120).json()["predictions"][0]

        with ThreadPoolExecutor(32) as pool:
            answers = list(pool.map(answer, range(64)))
    for n, served in enumerate(answers):
        alone = client.post("/predict", content=files[n]).json()["predictions"][0]
        assert served["path"] == str(n)
        assert served["probabilities"] == pytest.approx(alone["probabilities"], abs=1e-4)


def test_uploads_are_refused_before_they_end(untouched_site):
    app = make_app(untouched_site, limits=Limits(megabytes=0.01, requests=1))
    service = app.state.service

    def begun(header, value, body=None):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
        connection.putrequest("POST", "/predict")
        connection.putheader(header, value)
        connection.endheaders(body)
        return connection

    def status(connection):
        with connection.getresponse() as response:
            connection.close()
            return response.status

    with listening(app) as port:
        assert status(begun("Content-Length", 10**12)) == 413
        assert status(begun("Transfer-Encoding", "chunked", b"ffff\r\n" + bytes(20_000))) == 413

        slow = begun("Content-Length", 100, b"a start")
        wait_for(lambda: service.intake.requests == 1, 60)
        assert status(begun("Content-Length", 100)) == 503
        slow.close()
        wait_for(lambda: service.intake.requests == 0, 60)

        service.intake.limits = Limits(stall_seconds=0.01)
        assert status(begun("Content-Length", 100, b"a start")) == 408
