"""A warpgroup's math for 64 keys. They are the MMA's rows, so the sum over heads stays within four lanes."""

from cutlass import Float32, Int32

from dsa_plugin.cute import ptx, sync, wgmma
from dsa_plugin.logits.hopper.keys import Keys, Rows


def own_key(warp: Int32) -> tuple[Int32, Int32]:
    """The first of this lane's two rows of a tile, and which quarter of them it has."""
    lane = sync.lane_index()
    return 16 * (warp & 3) + (lane >> 2), lane & 3


def start_dots(keys: Keys, rows: Rows, queries: Int32, columns: int) -> list[Float32]:
    dots = None
    for step, fragment in enumerate(wgmma.begin(rows.fragments)):
        dots = wgmma.multiply(keys.KIND, fragment, wgmma.moved(queries, step * wgmma.STEP_BYTES), columns, dots)
    wgmma.commit()
    return dots or []


def gates_of(keys: Keys, weights: list[Float32]) -> list[Float32]:
    return [1 / keys.GAIN * weight for weight in weights]


def sum_heads(keys: Keys, dots: list[Float32], gates: list[Float32]) -> list[Float32]:
    """This lane's quarter of the sum over one query's heads, for each of its two keys."""
    sums = [Float32(0), Float32(0)]
    for i, dot in enumerate(dots):
        row = wgmma.row_of(i)
        sums[row] = ptx.fma(gates[wgmma.column_of(i)], keys.rectify(dot), sums[row])
    return sums
