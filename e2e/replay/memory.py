"""The first GPU's memory in use, by any process. It includes the working memory that PyTorch has cached."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

# PyTorch keeps freed memory until the GPU is full, so a peak lasts far longer than this.
_SECONDS_BETWEEN_READINGS = 0.1
_Result = TypeVar("_Result")


def used_gib() -> float | None:
    return torch.cuda.device_memory_used(0) / 2**30 if torch.cuda.is_available() else None


def with_peak_gib(work: Callable[[], _Result]) -> tuple[_Result, float | None]:
    readings, done = [], threading.Event()

    def watch() -> None:
        while not done.wait(_SECONDS_BETWEEN_READINGS):
            readings.append(used_gib())

    with ThreadPoolExecutor(1) as pool:
        watcher = pool.submit(watch)
        try:
            result = work()
        finally:
            done.set()
    watcher.result()
    return result, max(filter(None, [*readings, used_gib()]), default=None)
