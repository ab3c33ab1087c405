"""Reads `context_lens` on the device, as `dsa_plugin.lengths.as_matrix` passes it."""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from dsa_plugin.cute.memory import address, load


def row_length(mLengths: cute.Tensor, request: Int32, token: Any, next_n: Any) -> Int32:
    """A single column is the last token's length, and each token before it sees one key less."""
    columns = mLengths.shape[1]
    stored = load(Int32, address(mLengths, request, cutlass.min(token, columns - 1)))
    return cutlass.max(stored, 0) - cutlass.min(next_n - columns, next_n - 1 - token)
