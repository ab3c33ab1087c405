"""The shapes that speed is scored on, and their physical floors."""

import math
import random
from typing import NamedTuple

from dsa_plugin.checks import MAX_CONTEXT
from dsa_plugin.formats import index_cache, kv_cache, split8

TOP_K = 2048
PAGE_SIZE = 64
# A server's graphs are captured at the model's longest context.
LOGITS_WIDTH = 163_840
# In all the requests of a case.
MAX_TOKENS = 1 << 23

# Measured on an H100 80GB HBM3: a 1 GiB read, and 8192-cubed GEMMs. All are per microsecond.
_BYTES = 3.18e6
_FP8_FLOPS = 1483e6
_BF16_FLOPS = 779e6

# Index heads and attention heads on one rank.
MODELS = {"glm-tp8": (32, 8), "v32-tp8": (64, 16), "v32-dp": (64, 128)}
# By next_n, then by batch size.
_CONTEXTS: dict[int, dict[int, list[int | str]]] = {
    1: {1: [8192, 65536, 131072], 4: [32768, 131072], 16: [8192, 65536], 32: ["mixed"], 64: [32768, 131072]},
    4: {1: [131072], 4: [32768, 131072], 16: [32768, 131072], 64: [131072]},
}


class Case(NamedTuple):
    model: str
    index_heads: int
    heads: int
    next_n: int
    batch: int
    context: int | str

    @property
    def name(self) -> str:
        return f"{self.model}/n{self.next_n}/{self.batch}x{self.context}"

    @property
    def rows(self) -> int:
        return self.batch * self.next_n

    @property
    def lengths(self) -> list[int]:
        if isinstance(self.context, int):
            return [self.context] * self.batch
        return [int(131072 * 50 ** (-(i * 13 % 32) / 31)) for i in range(self.batch)]

    def logits_floor_us(self, index_format: str) -> float:
        """Each key read once, or the useful FLOPs if those take longer."""
        keys = sum(self.lengths)
        scored = self.next_n * keys - self.batch * math.comb(self.next_n, 2)
        read = (keys + self.rows * self.index_heads) * index_cache.token_bytes(index_format)
        if index_format == "split8" and self.next_n == 1:  # of a long row, only the picks need their low plane
            read -= sum(n - TOP_K for n in self.lengths if n > split8.ONE_PASS_LENGTH) * index_cache.INDEX_DIM // 2
        return max(read / _BYTES, 2 * scored * self.index_heads * index_cache.INDEX_DIM / _FP8_FLOPS)

    def attention_floor_us(self, kv_format: str, k: int = TOP_K) -> float:
        """Likewise for each pick."""
        picks = self.next_n * sum(min(length, k) for length in self.lengths)
        distinct_picks = sum(min(length, self.next_n * k) for length in self.lengths)
        head_values = kv_cache.QK_DIM + kv_cache.LATENT_DIM
        moved = distinct_picks * kv_cache.TOKEN_BYTES[kv_format] + 2 * self.rows * self.heads * head_values
        return max(moved / _BYTES, 2 * picks * self.heads * head_values / _BF16_FLOPS)

    def floor_us(self, kv_format: str, index_format: str = "fp8") -> float:
        """Top-k counts as free."""
        return self.logits_floor_us(index_format) + self.attention_floor_us(kv_format)


SCOREBOARD = [
    Case(model, *heads, next_n, batch, context)
    for model, heads in MODELS.items()
    for next_n, batches in _CONTEXTS.items()
    for batch, contexts in batches.items()
    for context in contexts
]


def random_cases(count: int, seed: int) -> list[Case]:
    """Shapes that no rule was tuned on: odd batches, every draft length, and contexts from 3k to 1M tokens."""
    draw, cases = random.Random(seed), []
    for _ in range(count):
        index_heads, heads = draw.choice((32, 64)), draw.choice((8, 16, 32, 64, 128))
        next_n, batch = draw.choice((1, 2, 3, 4, 6)), round(2 ** draw.uniform(0, 6.5)) | 1
        context = int(2 ** draw.uniform(11.5, math.log2(min(MAX_CONTEXT, MAX_TOKENS // batch - PAGE_SIZE))))
        cases.append(Case(f"i{index_heads}-h{heads}", index_heads, heads, next_n, batch, context))
    return cases
