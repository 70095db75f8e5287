"""Starts `hybrid-moe serve` with the arguments that are not listed here, and measures it as its clients see it.

Targets: one stream within 5% of the engine alone; a repeated 8k prompt in under 100 ms; no pause of over a second
beside a 32k prompt; 16 streams at 80% of the bandwidth bound; under load, every valid request answered and flat
memory; under 1% of a core when idle.
"""

import argparse
import asyncio
import collections
import contextlib
import json
import random
import re
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Iterator

import aiohttp
import numpy as np
import psutil

PROGRAM = [sys.executable, "-m", "hybrid_moe"]
_MALFORMED = [b"{", b'{"prompt": 7}', b'{"prompt": "a", "n": 0}', b'{"prompt": [-1]}', b'{"prompt": "a", "top_p": 2}']


class Client:
    def __init__(self, http: aiohttp.ClientSession, may_stop: bool) -> None:
        self.http, self.rng, self._bias = http, random.Random(0), dict.fromkeys(range(70, 90) if may_stop else (), 100)

    def prompt(self, tokens: int) -> list[int]:
        return [self.rng.randrange(100, 250) for _ in range(tokens)]

    async def tokens(self, prompt: list[int], count: int) -> AsyncIterator[float]:
        """When each piece came. Biases keep the model from stopping."""
        body = {"prompt": prompt, "max_tokens": count, "stream": True, "temperature": 0}
        body["logit_bias"] = self._bias
        async with self.http.post("/v1/completions", json=body, raise_for_status=True) as response:
            finish = None
            async for line in response.content:
                if line.startswith(b"data: {"):
                    finish = json.loads(line[6:])["choices"][0]["finish_reason"]
                    yield time.perf_counter()
            if finish != "length":
                raise RuntimeError(f"an answer ended with {finish}")

    async def times(self, prompt: list[int], count: int) -> list[float]:
        return [moment async for moment in self.tokens(prompt, count)]

    async def speed(self, streams: int, count: int) -> float:
        found = await asyncio.gather(*(self.times(self.prompt(16), count) for _ in range(streams)))
        start, end = max(times[0] for times in found), min(times[-1] for times in found)  # while all of them run
        inside = [[moment for moment in times[:count] if start <= moment <= end] for times in found]
        return sum((len(times) - 1) / (times[-1] - times[0]) for times in inside)

    async def repeat(self, length: int) -> float:
        await self.times(prompt := self.prompt(length), 1)
        start = time.perf_counter()
        return (await self.times(prompt, 1))[0] - start

    async def pause(self, length: int) -> float:
        stream = self.tokens(self.prompt(16), 1 << 20)
        times, long = [await anext(stream)], asyncio.create_task(self.times(self.prompt(length), 1))
        while not long.done():
            times.append(await anext(stream))
        await stream.aclose()
        return float(np.diff(times).max())

    async def one_of_many(self) -> str:
        luck, prompt = self.rng.random(), self.prompt(self.rng.randint(1, 24))
        if luck < 0.1:
            async with self.http.post("/v1/completions", data=self.rng.choice(_MALFORMED)) as response:
                return f"malformed, and refused with {response.status}"
        if luck < 0.2:
            await anext(stream := self.tokens(prompt, 1 << 20))
            await stream.aclose()
            return "disconnected"
        await self.times(prompt, self.rng.randint(1, 16))
        return "valid and answered"

    async def load(self, server: psutil.Process, requests: int) -> None:
        numbers, outcomes, memory = iter(range(requests)), collections.Counter[str](), []

        async def client() -> None:
            for number in numbers:
                outcomes[await self.one_of_many()] += 1
                memory.extend([f"{server.memory_info().rss / 1e6:.0f}"] * ((number + 1) % max(1, requests // 5) == 0))

        await asyncio.gather(*(client() for _ in range(64)))
        print(f"64 clients: {dict(outcomes)}; MB after each fifth: {', '.join(memory)}")


async def measure(url: str, server: psutil.Process, arguments: argparse.Namespace) -> None:
    async with aiohttp.ClientSession(url, timeout=aiohttp.ClientTimeout()) as http:
        client = Client(http, may_stop=not arguments.synthetic)
        for streams in (1, 4, 16):
            await asyncio.gather(*(client.times(client.prompt(16), 6) for _ in range(streams)))
            speeds = [await client.speed(streams, 64) for _ in range(3 if streams == 1 else 1)]
            print(f"{streams} at once: {np.median(speeds):.1f} tokens/s")
        print(
            f"A repeated prompt of {arguments.repeated} tokens: {1e3 * await client.repeat(arguments.repeated):.0f} ms"
        )
        print(
            f"The longest pause beside a prompt of {arguments.long} tokens: {await client.pause(arguments.long):.2f} s"
        )
        if not arguments.requests:
            return
        await client.load(server, arguments.requests)
    time.sleep(1)
    print(f"Idle: {server.cpu_percent(10):.1f}% of a core")


@contextlib.contextmanager
def running(command: list[str]) -> Iterator[tuple[str, psutil.Process]]:
    """A server's address and process, once it is ready."""
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(found[1] for line in server.stderr or () if (found := re.search(r" at (http://.*)/v1", line)))
            yield url, psutil.Process(server.pid)
        finally:
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--repeated", default=8192, type=int)
    parser.add_argument("--long", default=32000, type=int)
    parser.add_argument("--requests", default=2000, type=int)
    parser.add_argument("--synthetic", metavar="SHAPE", help="random int4 weights, all in RAM, in place of a model")
    arguments, flags = parser.parse_known_args()
    command = [sys.executable, "-m", "benchmarks.synthetic_server", arguments.synthetic]
    if not arguments.synthetic:
        alone = json.loads(subprocess.check_output([*PROGRAM, "bench", *flags, "--json", "--prompt-tokens", ""]))
        print(f"The engine alone: {1 / alone['decode'][0]['seconds']:.1f} tokens/s")
        command = [*PROGRAM, "serve", *flags, "--port", "0"]
    with running(command) as (url, server):
        asyncio.run(measure(url, server, arguments))


if __name__ == "__main__":
    main()
