"""Keeps requests in flight, and names what has become of a server that stops answering."""

import contextlib
import re
import subprocess
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait

import requests

from e2e.command_line import describe
from e2e.server import Server
from e2e.soak.client import Reply, send
from e2e.soak.ledger import Ledger
from e2e.soak.traffic import Request

IN_FLIGHT = 12  # Twice what the server runs at once. The bound keeps a slow server's queue from looking like a hang.
_EXIT_SECONDS = 10


def drive(server: Server, pool: Executor, waves: Iterable[Iterable[Request]], ledger: Ledger) -> None:
    """Each wave is answered in full before the next one starts."""
    pending: set[Future[Reply]] = set()

    def collect_until(remaining: int) -> None:
        while len(pending) > remaining:
            for future in wait(pending, return_when=FIRST_COMPLETED).done:
                pending.remove(future)
                ledger.add(future.result())

    for wave in waves:
        for request in wave:
            time.sleep(request.delay)
            pending.add(pool.submit(send, server, request))
            collect_until(IN_FLIGHT - 1)
        collect_until(0)


def for_seconds(seconds: float, arrivals: Iterator[Request]) -> Iterator[Request]:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        yield next(arrivals)


@contextlib.contextmanager
def diagnosed(server: Server) -> Iterator[None]:
    try:
        yield
    except requests.RequestException as error:
        cause = describe(error)
        # A timeout has one type before a reply starts, another within a stream, and a third from a flush.
        kind = "hang" if "timed out" in cause.lower() else "failed request"
        if isinstance(error, requests.ConnectionError | requests.exceptions.ChunkedEncodingError) and kind != "hang":
            with contextlib.suppress(subprocess.TimeoutExpired):
                server.process.wait(_EXIT_SECONDS)
        if (status := server.process.poll()) is not None:
            logged = re.findall(r"^[\w.]*(?:Error|Exception)\b.*", server.log.read_text(errors="replace"), re.MULTILINE)
            kind, cause = "crash", ": ".join([f"the server exited with status {status}", *logged[-1:]])
        raise RuntimeError(f"{kind}: {cause}: see {server.log}") from error
