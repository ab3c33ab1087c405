"""The soak's requests, and the server sizes that they are made to strain."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, replace

from e2e.server import mtp_flags
from e2e.stand_in import END_OF_SEQUENCE, VOCABULARY, continuation

_CONTEXT = 8192
_POOL = 12288
_MTP_STEPS = 3
LONGEST = _CONTEXT - (_MTP_STEPS + 1)  # Prompt and reply together. SGLang keeps the rest for drafts.

_FLAGS = f"""--kv-cache-dtype fp8_e4m3 --context-length {_CONTEXT} --max-running-requests 6 --mem-fraction-static 0.95
    --chunked-prefill-size 2048 --cuda-graph-bs-decode 2 6 --disable-prefill-cuda-graph"""
_COMMON_FLAGS = [*_FLAGS.split(), *mtp_flags(_MTP_STEPS)]
STOCK_FLAGS = [*_COMMON_FLAGS, *f"--no-dsa-plugin --max-total-tokens {4 * _CONTEXT}".split()]
PLUGIN_FLAGS = [
    *_COMMON_FLAGS,
    *f"--dsa-plugin --max-total-tokens {_POOL} --enable-hierarchical-cache --hicache-ratio 4".split(),
]
# The scheduler then sets aside too little for the replies of the requests that it admits, and runs out of pages.
OVERCOMMIT = {"SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION": "32"}


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    new_tokens: int
    delay: float = 0  # Seconds after the previous request.
    abort_after: int | None = None  # How many streamed chunks to wait for.
    disconnects: bool = False  # Instead of asking for the abort.


class Traffic:
    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)
        # Together they overflow the GPU's pool, and fit in the host's.
        self._prefixes = [self._tokens(length) for length in range(1500, 5001, 700)]

    def drill(self) -> list[list[Request]]:
        """Waves that, sent one after the other, cause every event by their sizes alone, however slow the server."""
        prefix = self._tokens(3000)
        # The prompts leave 192 tokens of the pool for each reply. Before it retracts, the server evicts `prefix`.
        squeeze = [self._request(_POOL // 4 - 192, 320) for _ in range(4)]
        return [
            [self._request(3100, 64, prefix), replace(self._request(2500, 1000), abort_after=2)],
            [self._request(3200, 64, prefix), self._request(LONGEST - 64, 64)],
            squeeze,
            [self._request(3300, 64, prefix)],
        ]

    def arrivals(self) -> Iterator[Request]:
        """Bursts, with pauses in which the batch shrinks."""
        draw = self._random
        while True:
            new_tokens, prefix = draw.randint(64, 512), draw.choice(self._prefixes)
            shapes = [
                (len(prefix) + draw.randint(1, 600), prefix),
                (draw.randint(1, 5000), []),
                (LONGEST - new_tokens, prefix),
            ]
            length, start = draw.choices(shapes, weights=(6, 3, 1))[0]
            yield replace(
                self._request(length, new_tokens, start),
                delay=draw.expovariate(0.5 if draw.random() < 0.03 else 20),
                abort_after=draw.choice((0, 1, 4, 16)) if draw.random() < 0.15 else None,
                disconnects=draw.random() < 0.3,
            )

    def _tokens(self, count: int) -> list[int]:
        return self._random.choices(range(VOCABULARY), k=count)

    def _request(self, length: int, new_tokens: int, prefix: list[int] | None = None) -> Request:
        """The reply avoids the end of sequence: with `ignore_eos`, SGLang would reserve all of it and never retract."""
        prompt = [*(prefix or []), *self._tokens(length - len(prefix or []))]
        while END_OF_SEQUENCE in continuation(prompt, new_tokens):
            prompt[-1] = self._random.randrange(VOCABULARY)
        return Request(prompt, new_tokens)
