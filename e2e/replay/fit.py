"""Whether a stand-in and its conversations fit in a GPU. If not, a replay would time prefills of evicted history."""

from e2e.replay import ReplayError
from e2e.replay.trace import Trace, Turn
from e2e.stand_in import StandIn
from e2e.tokenizer import message_tokens

MEMORY_FRACTION = 0.9
_GIB = 2**30
_OVERHEAD = _GIB  # The CUDA context, and SGLang's copies of the absorbed weights.


def needed_bytes(stand_in: StandIn, trace: Trace, concurrency: int, output_tokens: int) -> int:
    """The weights, and the caches of the longest conversations at their last turn."""

    def final_length(turns: list[Turn]) -> int:
        prompts = sum(message_tokens(str(message.content)) for turn in turns for message in turn.messages)
        return prompts + len(turns) * (1 + output_tokens)

    tokens = sum(sorted(map(final_length, trace.conversations))[-concurrency:])
    return _OVERHEAD + stand_in.weight_bytes + tokens * stand_in.cache_bytes_per_token


def require_fit(needed: int, gpu_bytes: int) -> None:
    if needed > MEMORY_FRACTION * gpu_bytes:
        raise ReplayError(
            f"the stand-in and its conversations need {needed / _GIB:.0f} GiB, and the servers get "
            f"{MEMORY_FRACTION * gpu_bytes / _GIB:.0f} GiB of this GPU: lower --concurrency, or size the cache "
            "yourself with `-- --max-total-tokens N`"
        )
