"""`python -m benchmarks.serving SITE IMAGES`: what HTTP adds to a model, alone and under load.

It starts `scope-flwr serve` on a free loopback port, and stops it at the end.
"""

import argparse
import http.client
import itertools
import json
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil

import scope_flwr


class Caller:
    """One kept-alive connection. It is light, because it shares the CPU with the server."""

    def __init__(self, port: int) -> None:
        self._connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)

    def label(self, image: bytes) -> Any:
        """Return the server's label or findings for an image, or None if the request failed."""
        try:
            self._connection.request("POST", "/predict", image)
            reply = json.load(self._connection.getresponse())["predictions"][0]
        except (OSError, http.client.HTTPException, KeyError, ValueError):
            self._connection.close()
            return None
        return reply.get("label", reply.get("labels"))


@contextmanager
def _server(site: Path, device: str) -> Iterator[tuple[psutil.Process, int]]:
    words = [sys.executable, "-m", "scope_flwr", "serve", str(site), "--port=0", "--device", device]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as process:
        try:
            if not process.stdout or not (line := process.stdout.readline()):
                sys.exit("The server did not start.")
            yield psutil.Process(process.pid), int(line.rpartition(":")[2])
        finally:
            process.terminate()


def _timed(work: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = work(*arguments)
    return time.perf_counter() - start, result


def _timed_after_a_rest(work: Callable[..., Any], *arguments: Any) -> float:
    """After a pass, torch's threads spin for a while, and would slow the other process down."""
    time.sleep(0.1)
    return _timed(work, *arguments)[0]


def measure(
    site: Path, paths: list[Path], seconds: float, callers: int, device: str
) -> dict[str, Any]:
    """Compare the server with the same model in this process, for classes or findings."""
    images = [path.read_bytes() for path in paths]
    predictor = scope_flwr.load(site, device=device)
    predictor.predict(paths[:8])
    before, predictions = _timed(predictor.predict, paths)
    expected = [one.label if hasattr(one, "label") else one.labels for one in predictions]

    with _server(site, device) as (server, port):
        # The two take turns, so that a change in the machine's speed falls on both.
        caller, passes, requests = Caller(port), [], []
        for image in images[:55]:
            passes.append(
                _timed_after_a_rest(predictor.answers, [predictor.decode(image, "image")])
            )
            requests.append(_timed_after_a_rest(caller.label, image))
        own_pass, request = (statistics.median(times[5:] or times) for times in (passes, requests))

        def call_until(end: float, first: int) -> list[tuple[float, bool, bool]]:
            caller, calls = Caller(port), []
            for n in itertools.count(first, callers):
                took, label = _timed(caller.label, images[n % len(images)])
                calls.append((took, label is None, label not in (None, expected[n % len(images)])))
                if time.perf_counter() > end:
                    break
            return calls

        with ThreadPoolExecutor(callers) as pool:
            start, memory, idle = time.perf_counter(), [], sum(server.cpu_times()[:2])
            futures = [pool.submit(call_until, start + seconds, n) for n in range(callers)]
            for _ in range(10):
                time.sleep(seconds / 10)
                memory.append(round(server.memory_info().rss / 1e6))
            times, failed, differing = zip(*(c for f in futures for c in f.result()), strict=True)
            served = (len(times) - sum(failed)) / (time.perf_counter() - start)
            server_cpu = (sum(server.cpu_times()[:2]) - idle) / len(times)

    cpu_start = time.process_time()
    direct = 2 * len(paths) / (before + _timed(predictor.predict, paths)[0])
    direct_cpu = (time.process_time() - cpu_start) / len(paths)
    return {
        "model_pass_ms": round(1000 * own_pass, 1),
        "lone_request_ms": round(1000 * request, 1),
        "request_over_pass": round(request / own_pass, 3),
        "callers": callers,
        "seconds": seconds,
        "requests": len(times),
        "failed": sum(failed),
        "labels_unlike_predict": sum(differing),
        "median_wait_ms": round(1000 * statistics.median(times)),
        "longest_wait_ms": round(1000 * max(times)),
        "served_per_second": round(served, 1),
        "predict_per_second": round(direct, 1),
        "served_over_predict": round(served / direct, 3),
        # Unlike the rates, these two hardly depend on what else the machine is doing.
        "server_cpu_ms_per_image": round(1000 * server_cpu, 1),
        "predict_cpu_ms_per_image": round(1000 * direct_cpu, 1),
        "server_megabytes_at_each_tenth": memory,
    }


def main() -> None:
    """Measure, and print the figures as JSON."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("site", type=Path, help="a site, a run or an export")
    parser.add_argument("images", type=Path, help="a folder of JPEG or PNG files")
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--callers", type=int, default=32)
    parser.add_argument("--most-images", type=int, default=300)
    parser.add_argument("--device", default="auto")
    given = parser.parse_args()
    paths = sorted(p for p in given.images.rglob("*") if p.suffix in (".jpg", ".jpeg", ".png"))
    if not paths:
        parser.error(f"{given.images} holds no JPEG or PNG files")
    paths = random.Random(0).sample(paths, min(len(paths), given.most_images))
    figures = measure(given.site, paths, given.seconds, given.callers, given.device)
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
