"""A coordinator and sites in network namespaces of their own, joined by links with a delay."""

import asyncio
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager

HOST = "10.77.0.1"


def can_make_namespaces():
    name = f"scope{os.getpid()}"
    if (
        not shutil.which("ip")
        or subprocess.run(["ip", "netns", "add", name], capture_output=True).returncode
    ):
        return False
    return not subprocess.run(["ip", "netns", "delete", name]).returncode


class Network:
    def __init__(self, sites):
        self.sites = list(sites)

    def space(self, name):
        return f"scope{os.getpid()}-{name if name in self.sites else 'hub'}"

    def inside(self, name):
        return ["ip", "netns", "exec", self.space(name)]

    def ip(self, name, words):
        subprocess.run(["ip", "-n", self.space(name), *words.split()], check=True)

    def connect(self, site, up):
        self.ip("hub", f"link set to-{site} {'up' if up else 'down'}")

    def delay(self, port, seconds):
        """The command of a relay from HOST to loopback that holds all bytes back: netem is rare."""
        return [*self.inside("hub"), sys.executable, __file__, str(port), str(seconds)]


@contextmanager
def network(sites):
    """No namespace has a route to anywhere else."""
    made = Network(sites)
    try:
        for name in ("hub", *sites):
            subprocess.run(["ip", "netns", "add", made.space(name)], check=True)
            made.ip(name, "link set lo up")
        made.ip("hub", f"address add {HOST}/32 dev lo")
        for number, site in enumerate(sites, start=1):
            made.ip("hub", f"link add to-{site} type veth peer name out netns {made.space(site)}")
            made.ip("hub", f"address add 10.77.{number}.1/24 dev to-{site}")
            made.ip(site, f"address add 10.77.{number}.2/24 dev out")
            made.connect(site, up=True)
            made.ip(site, "link set out up")
            made.ip(site, f"route add {HOST} via 10.77.{number}.1")
        yield made
    finally:
        for name in ("hub", *sites):
            subprocess.run(["ip", "netns", "delete", made.space(name)])


async def _relay(port, seconds):
    async def pass_on(reader, writer):
        loop, held = asyncio.get_running_loop(), asyncio.Queue()

        async def deliver():
            while (item := await held.get())[1]:
                await asyncio.sleep(item[0] - loop.time())
                writer.write(item[1])
            writer.close()

        delivering = asyncio.create_task(deliver())
        try:
            while data := await reader.read(1 << 20):
                held.put_nowait((loop.time() + seconds, data))
        finally:
            held.put_nowait((0, b""))
            await delivering

    async def serve(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        both = (pass_on(reader, far_writer), pass_on(far_reader, writer))
        await asyncio.gather(*both, return_exceptions=True)

    await (await asyncio.start_server(serve, HOST, port)).serve_forever()


if __name__ == "__main__":
    asyncio.run(_relay(int(sys.argv[1]), float(sys.argv[2])))
