"""The best `k` of the scores in a program's registers: a search by counting finds the cutoff, and a scan lists them.

A key is an integer in the scores' order, with one key for both zeros and one, the lowest, for NaN.
"""

import triton
import triton.language as tl

_INFINITY_KEY = tl.constexpr(0x7F800000)
_NAN_KEY = tl.constexpr(-0x7F800001)
# Smooth scores need fewer. After these, halving the keys' range ends any search within 32 more.
_INTERPOLATIONS = tl.constexpr(16)


@triton.jit
def _key(score: tl.tensor) -> tl.tensor:
    bits = score.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _score(key: tl.tensor) -> tl.tensor:
    """NaN past either infinity."""
    return tl.where(key < 0, -key | -(2**31), key).to(tl.float32, bitcast=True)


@triton.jit
def _excess(count: tl.tensor, k: tl.tensor) -> tl.tensor:
    """In square roots, a count is near enough linear in the threshold, both in a bell curve's middle and its tail."""
    return tl.sqrt(count.to(tl.float32)) - tl.sqrt(k.to(tl.float32))


@triton.jit
def _search(
    scores: tl.tensor, size: tl.tensor, k: tl.tensor, bottom: tl.tensor, top: tl.tensor, near_bottom: tl.tensor
) -> tl.tuple:
    """A threshold that exactly `k` scores reach, or else the `k`-th best score. Also says if it is the latter.

    This is regula falsi with the Illinois rule. `bottom` and `top` only steer it, so any values will do.
    """
    low, high = _NAN_KEY, _INFINITY_KEY + 1
    low_excess, high_excess = tl.where(near_bottom, 0.0, _excess(size, k)), _excess(tl.zeros_like(k), k)
    count, step = -1, 0
    while (count != k) & (low + 1 < high):
        guess = tl.fma(top - bottom, low_excess / (low_excess - high_excess), bottom)
        interpolates = (step < _INTERPOLATIONS) & (tl.abs(guess) < float("inf"))
        probe = tl.where(interpolates, _key(guess), (low >> 1) + (high >> 1))
        probe = tl.minimum(tl.maximum(probe, low + 1), high - 1)
        previous, count = count, tl.sum((scores >= _score(probe)).to(tl.float32)).to(tl.int32)
        damping = tl.where((step > 0) & ((previous >= k) == (count >= k)), 0.5, 1.0)
        if count >= k:
            low, bottom, low_excess, high_excess = probe, _score(probe), _excess(count, k), high_excess * damping
        else:
            high, top, high_excess, low_excess = probe, _score(probe), _excess(count, k), low_excess * damping
        step += 1
    return low, count != k


@triton.jit
def find_winners(
    scores: tl.tensor, size: tl.tensor, k: tl.tensor, bottom: tl.tensor, top: tl.tensor, near_bottom: tl.tensor
) -> tl.tuple:
    """Flags the best `k`, and returns a score that they all reach."""
    cutoff, tied = _search(scores, size, k, bottom, top, near_bottom)
    threshold = cutoff
    if tied:
        # Search again, with the ties ranked by position.
        keys = tl.where(scores == scores, _key(scores), _NAN_KEY)
        ranks = tl.where(keys == cutoff, -tl.arange(0, scores.numel), -scores.numel)
        scores = tl.where(keys > cutoff, 1, ranks).to(tl.float32)
        threshold, tied = _search(scores, size, k, -size.to(tl.float32), tl.zeros_like(top), False)
    return scores >= _score(threshold), _score(cutoff)


@triton.jit
def _columns(tile: tl.tensor) -> tl.tuple:
    """Taking them apart moves each row into one thread."""
    if tile.shape[1] == 2:
        columns = tile.split()
    else:
        even, odd = tile.reshape(tile.shape[0], tile.shape[1] // 2, 2).split()
        evens, odds = _columns(even), _columns(odd)
        columns = ()
        for pair in tl.static_range(len(evens)):
            columns += (evens[pair], odds[pair])
    return columns


@triton.jit
def list_winners(picks: tl.tensor, wins: tl.tensor, firsts: tl.tensor) -> None:
    """Stores their positions in order. `wins` flags groups of neighbours, which start at `firsts`."""
    members = _columns(wins.to(tl.int8).reshape(firsts.numel, wins.numel // firsts.numel))
    # A group's flags wait for the scan in one register. Apart, they would spill.
    counts, flags = tl.zeros_like(firsts), tl.zeros_like(firsts)
    for member in tl.static_range(len(members)):
        counts += members[member]
        flags += members[member].to(tl.int32) << member
    place = (tl.cumsum(counts, 0) - counts).to(tl.uint32)
    for member in tl.static_range(len(members)):
        won = flags >> member & 1
        tl.store(picks + place, firsts + member, won != 0)
        place += won.to(tl.uint32)
