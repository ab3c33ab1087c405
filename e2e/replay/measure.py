"""One server's figures at each concurrency."""

import itertools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from e2e.decode_time import TIMED_STEPS, fill_prefix_cache, profile_decode, span_us
from e2e.replay.client import run_client
from e2e.replay.trace import Trace
from e2e.server import GpuEvent, Server

_TIMEOUT = 3600  # A real checkpoint loads and compiles for a long time.
_WARM_UP_TOKENS = 3000
_CLIENT_FIGURES = ("median_ttft_ms", "p99_ttft_ms", "median_tpot_ms", "p99_tpot_ms", "output_throughput")


@dataclass(frozen=True)
class Workload:
    model: str
    traces: dict[int, Trace]  # For each concurrency.
    output_tokens: int


@dataclass(frozen=True)
class Measurement:
    mtp_steps: int
    concurrency: int
    start_up_line: str | None
    figures: dict[str, float | None]
    replies: list[list[str]]  # For each conversation and turn.


def measure(
    workload: Workload, flags: Sequence[str], plugin: bool, log: Path, announce: Callable[[str], None]
) -> list[Measurement]:
    announce("starting the server")
    switch = "--dsa-plugin" if plugin else "--no-dsa-plugin"
    with Server(workload.model, log, [*flags, switch], timeout=_TIMEOUT, chat=True) as server, server.lifeline():
        server.wait_until_ready()
        line = server.start_up_line() if plugin else None
        steps = server.settings()["speculative_num_steps"] or 0
        measurements = []
        for concurrency, trace in workload.traces.items():
            announce(f"replaying at concurrency {concurrency}")
            prompts = [
                server.post("/tokenize", **turns[0].model_dump()).json()["tokens"]
                for turns in trace.conversations[:concurrency]
            ]
            # The client warms up with one conversation. This compiles whatever a full batch needs.
            server.generate([prompt[:_WARM_UP_TOKENS] for prompt in prompts], [TIMED_STEPS] * len(prompts))
            result = run_client(server, trace, concurrency, workload.output_tokens)

            # Last, while the cache still holds the first turns: their prefill is much of a replay's time.
            announce(f"profiling a step at concurrency {concurrency}")
            fill_prefix_cache(server, prompts)
            step_ms = median_step_ms(profile_decode(server, prompts, steps))
            figures = {name: result[name] for name in (*_CLIENT_FIGURES, "accept_length")}
            figures |= {"gpu_step_ms": step_ms, "cache_hit_rate_pct": result["cache_report"]["cache_hit_rate_pct"]}
            texts = iter(result["generated_texts"])
            replies = [list(itertools.islice(texts, len(turns))) for turns in trace.conversations]
            measurements.append(Measurement(steps, concurrency, line, figures, replies))
        return measurements


def median_step_ms(replays: list[list[GpuEvent]]) -> float | None:
    """The time in graphs from one replay of the whole model to the next; None for a server without decode graphs.

    The draft's graphs and the pieces of a prefill graph are far smaller, and their number depends on the flags.
    """
    largest = max(map(len, replays), default=0)
    starts = [index for index, nodes in enumerate(replays) if 2 * len(nodes) > largest]
    steps = [sum(map(span_us, replays[start:end])) for start, end in itertools.pairwise(starts)]
    return statistics.median(steps[:TIMED_STEPS]) / 1000 if len(steps) >= TIMED_STEPS else None
