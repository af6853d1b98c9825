"""Images of one site, and an app on a real loopback port."""

import io
import socket
import threading
from contextlib import contextmanager

import numpy as np
import uvicorn
from PIL import Image

from tests.helpers import picture, wait_for

CLASSES = ("across", "down", "plain")
TOKEN = "a-token-for-the-tests"


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def images(count, domain="grey", labels=(0, 1, 2), seed=1):
    rng = np.random.default_rng(seed)
    return [png(picture(domain, labels[n % len(labels)], rng)) for n in range(count)]


def write_images(folder, count):
    """A file's name begins with its class, and holds markup that a page must show as text."""
    for n, data in enumerate(images(count, seed=0)):
        (folder / f"{CLASSES[n % 3]} <img src=x> {n}.png").write_bytes(data)
    return folder


def as_form(files):
    return [("images", (f"{n}.png", data)) for n, data in enumerate(files)]


@contextmanager
def listening(app, port=0):
    with socket.create_server(("127.0.0.1", port)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", loop="asyncio"))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            wait_for(lambda: server.started, 60)
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()
