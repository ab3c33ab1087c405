"""GPU time a call, from one CUDA graph of many calls with a cold L2."""

import functools
import statistics
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

Item = TypeVar("Item")
_REPLAYS = 7


@functools.cache
def _l2_flusher() -> torch.Tensor:
    return torch.zeros(256 << 20, dtype=torch.uint8, device="cuda").view(torch.float32)


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def graph_microseconds(call: Callable[[Item], object], items: Sequence[Item]) -> float:
    """The median over replays of a graph that calls `call` on each item."""
    call(items[0])
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    # `torch.cuda.graph` would also collect garbage and empty the allocator, which takes longer than the measurement.
    with torch.cuda.stream(_capture_stream()):
        graph.capture_begin()
        for item in items:
            call(item)
        graph.capture_end()
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(_REPLAYS)]
    for start, end in events:
        _l2_flusher().sum()
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in events) * 1e3 / len(items)
