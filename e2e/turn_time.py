"""The wait for the first token of a turn that follows a cached conversation."""

import statistics
import time

from e2e.server import Server
from e2e.stand_in import random_prompt

NEW_TOKENS = (512, 1600, 4096)
_WARM_UPS, _TURNS = 2, 7


def first_token_ms(server: Server, cached: list[int], new_tokens: int) -> float:
    """The median wall time of requests for one token, HTTP included."""
    times = []
    for turn in range(_WARM_UPS + _TURNS):
        prompt = cached + random_prompt(new_tokens, seed=new_tokens + turn)
        began = time.perf_counter()
        server.generate([prompt], [1])
        times.append(1e3 * (time.perf_counter() - began))
    return statistics.median(times[_WARM_UPS:])
