"""A stream from S3 on loopback, with 50 ms added to each request, beside the same from the disk."""

import asyncio
import contextlib
import subprocess
import sys
from functools import partial
from pathlib import Path

import packhorse as ph
from benchmarks.corpora import paragraphs, write_shards
from benchmarks.harness import Contender, bar, race
from tests.servers import free_ports, s3_server

ROWS, FILES, DELAY = 3_000_000, 20, 0.05


async def delaying(port, target):
    """Pass connections on, and hold back the beginning of each request."""

    async def copy(reader, writer):
        while data := await reader.read(1 << 20):
            if data.startswith((b"GET ", b"HEAD ")):
                await asyncio.sleep(DELAY)
            writer.write(data)
            await writer.drain()
        writer.close()

    async def serve(reader, writer):
        answers, requests = await asyncio.open_connection("127.0.0.1", target, limit=1 << 20)
        await asyncio.gather(copy(reader, requests), copy(answers, writer), return_exceptions=True)

    server = await asyncio.start_server(serve, "127.0.0.1", port)
    print(flush=True)
    await server.serve_forever()


def ours(path, **options):
    with ph.Loader(ph.stream(path, **options).shuffle().batch(256), epoch=0) as loader:
        return sum(len(batch["text"]) for batch in loader)


@contextlib.contextmanager
def slow_s3(folder):
    """The options for a server behind the delay, and a file system that has no delay."""
    folder.mkdir()
    with s3_server(folder) as (settings, system):
        (port,), target = free_ports(1), settings["endpoint_url"].rpartition(":")[2]
        command = [sys.executable, "-m", "benchmarks.stream_s3", str(port), target]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as proxy:
            try:
                proxy.stdout.readline()
                yield settings | {"endpoint_url": f"http://127.0.0.1:{port}"}, system
            finally:
                proxy.kill()


def run(options):
    with slow_s3(options.folder / "s3") as (slow, system):
        for ending in ("parquet", "jsonl.gz"):
            compare(options, ending, system, slow)


def compare(options, ending, system, settings):
    folder = options.folder / f"s3-{ending}"
    for path in map(
        Path, write_shards(folder, paragraphs(options, ROWS // 10), ending, FILES // 10)
    ):
        for copy in range(1, 10):
            path.with_name(f"{copy}-{path.name}").write_bytes(path.read_bytes())
    system.put(f"{folder}/", f"data/{ending}/", recursive=True)
    size = sum(path.stat().st_size for path in folder.iterdir())
    contenders = [
        Contender("Disk", partial(ours, folder)),
        Contender("S3", partial(ours, f"s3://data/{ending}", storage_options=settings)),
    ]
    rates = race(
        f"{ROWS:,} rows of {ending}, {size / 1e6:,.0f} MB", "rows", contenders, options.rounds
    )
    bar("S3 against the disk", rates["S3"] / rates["Disk"], least=0.7)


if __name__ == "__main__":
    asyncio.run(delaying(*map(int, sys.argv[1:])))
