"""One server's figures at each concurrency."""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from e2e.decode_time import TIMED_STEPS, fill_prefix_cache, profile_decode, span_us
from e2e.replay import memory
from e2e.replay.client import waiting_client
from e2e.replay.trace import Trace
from e2e.server import GpuEvent, Server

_TIMEOUT = 3600  # A real checkpoint loads and compiles for a long time.
_WARM_UP_TOKENS = 6000  # Past the top-k size, below which SGLang takes shortcuts.
_TURN_TOKENS = 1400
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
    began = time.monotonic()
    with ExitStack() as stack:
        server = stack.enter_context(Server(workload.model, log, [*flags, switch], timeout=_TIMEOUT, chat=True))
        stack.enter_context(server.lifeline())
        clients = {
            concurrency: stack.enter_context(waiting_client(server, trace, concurrency, workload.output_tokens))
            for concurrency, trace in workload.traces.items()
        }
        server.wait_until_ready()
        start_up_s, idle_gib, settings = time.monotonic() - began, memory.used_gib(), server.settings()
        line = server.start_up_line() if plugin else None
        steps = settings["speculative_num_steps"] or 0
        measurements = []
        for concurrency, trace in workload.traces.items():
            announce(f"replaying at concurrency {concurrency}")
            prompts = [
                server.post("/tokenize", **turns[0].model_dump()).json()["tokens"]
                for turns in trace.conversations[:concurrency]
            ]
            _warm_up(server, prompts)
            result, peak_gib = memory.with_peak_gib(clients[concurrency])
            figures = {name: result[name] for name in (*_CLIENT_FIGURES, "accept_length")} | {
                "cache_hit_rate_pct": result["cache_report"]["cache_hit_rate_pct"],
                "idle_memory_gib": idle_gib,
                "gpu_memory_gib": peak_gib,
                "cache_ktokens": settings["max_total_num_tokens"] / 1000,
                "start_up_s": start_up_s,
            }

            # Last, while the cache still holds the first turns: their prefill is much of a replay's time.
            announce(f"profiling a step at concurrency {concurrency}")
            fill_prefix_cache(server, prompts)
            replays = profile_decode(server, prompts, steps, _profile_file(log, f"decode{concurrency}"))
            figures["gpu_step_ms"] = median_step_ms(replays)
            texts = iter(result["generated_texts"])
            replies = [list(itertools.islice(texts, len(turns))) for turns in trace.conversations]
            measurements.append(Measurement(steps, concurrency, line, figures, replies))
        turn = _with_new_end(prompts[0], _TURN_TOKENS)
        server.profile(lambda: server.generate([turn], [1]), _profile_file(log, "prefill"), host=True)
        return measurements


def _warm_up(server: Server, prompts: list[list[int]]) -> None:
    """Compiles what a first turn, a later one and a shrinking batch need. A shared prefix keeps it short."""
    first = prompts[0][:_WARM_UP_TOKENS]
    server.generate([first], [1])
    server.generate([_with_new_end(first, _TURN_TOKENS)], [1])
    ends = range(1, len(prompts) + 1)
    server.generate([_with_new_end(first, end) for end in ends], [TIMED_STEPS + end for end in ends])


def _with_new_end(prompt: list[int], tokens: int) -> list[int]:
    """No longer than the prompt, which is known to fit in the context."""
    return prompt[:-tokens] + prompt[:tokens]


def _profile_file(log: Path, name: str) -> Path:
    return log.with_name(f"{log.stem}-{name}.trace.json.gz")


def median_step_ms(replays: list[list[GpuEvent]]) -> float | None:
    """The time in graphs from one replay of the whole model to the next; None for a server without decode graphs.

    The draft's graphs and the pieces of a prefill graph are far smaller, and their number depends on the flags.
    """
    largest = max(map(len, replays), default=0)
    starts = [index for index, nodes in enumerate(replays) if 2 * len(nodes) > largest]
    steps = [sum(map(span_us, replays[start:end])) for start, end in itertools.pairwise(starts)]
    return statistics.median(steps[:TIMED_STEPS]) / 1000 if len(steps) >= TIMED_STEPS else None
