"""Reads a batch's layout on the device: lengths as `lengths.as_matrix` passes them, and `selection.groups`."""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from dsa_plugin.cute.memory import address, load, load_vector


def row_length(mLengths: cute.Tensor, request: Int32, token: Any, next_n: Any) -> Int32:
    """A single column is the last token's length, and each token before it sees one key less."""
    columns = mLengths.shape[1]
    stored = load(Int32, address(mLengths, request, cutlass.min(token, columns - 1)))
    return cutlass.max(stored, 0) - cutlass.min(next_n - columns, next_n - 1 - token)


def origin(mGroups: cute.Tensor | None, request: Int32, next_n: Any) -> tuple[Int32, Int32]:
    """A request's row of the page table, and its first query row. In a ragged batch the request is a group."""
    if mGroups is None:
        return request, request * next_n
    table_row, first_row = load_vector(Int32, address(mGroups, request), 2)
    return table_row, first_row
