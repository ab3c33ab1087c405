"""The two ways to multiply token fragments by the queries or the weights. Both use the layouts of `cute.wgmma`.

A warpgroup MMA with A in registers holds up its scheduler for 13 cycles however few its columns are, so narrow blocks
use warp-level MMAs, whose issue overlaps the conversions.
"""

from collections.abc import Iterator, Sequence
from itertools import count, islice
from operator import add
from typing import Any

from cutlass import Float32, Int32

from dsa_plugin.attention.hopper.tokens import Fragment, KeyScaling, Piece
from dsa_plugin.cute import memory, ptx, sync, wgmma
from dsa_plugin.formats.kv_cache import QK_DIM

Accumulator = list[Float32]
# For each step of 16 tokens; empty if the format has no scales.
Ratios = list[list[Int32]]


def _fragments(pieces: Sequence[Piece], ahead: int) -> Iterator[tuple[Piece, Fragment]]:
    """Traced as they are taken, with the loads `ahead` pieces before their use."""
    loaded: list[list[Int32]] = []
    for i, piece in enumerate(pieces):
        loaded += [memory.load_matrices(p.at, p.transposed) for p in pieces[len(loaded) : i + 1 + ahead]]
        yield from ((piece, fragment) for fragment in piece.steps(loaded[i]))


def _scaled(kind: str, pairs: Sequence[Int32], factors: Sequence[Int32]) -> list[Int32]:
    return [ptx.multiply_pairs(kind, pair, factor) for pair, factor in zip(pairs, factors, strict=True)]


def _place(index: int, parts: int) -> tuple[int, int]:
    """The output part and the step of a value fragment: they come two steps at a time for each part in turn."""
    return index // 2 % parts, 2 * (index // (2 * parts)) + index % 2


class WarpProducts:
    """With few heads, the accumulators and B are smaller than A, so they take the ratios."""

    key_gain = 1.0

    def __init__(self, heads: int, few_registers: bool) -> None:
        self.heads, self.few_registers = heads, few_registers

    def _b_fragments(self, b: Int32) -> Iterator[list[list[Int32]]]:
        """For each step, B of each 8 heads."""
        lane = sync.lane_index()
        for step in count(0, 2):
            row, column = divmod(step, wgmma.STEPS_PER_ROW)
            start = b + wgmma.swizzled(lane & 7, 2 * column + (lane >> 3)) + row * self.heads * wgmma.ROW_BYTES
            loaded = [memory.load_matrices(start + head * wgmma.ROW_BYTES) for head in range(0, self.heads, 8)]
            yield from ([words[first : first + 2] for words in loaded] for first in (0, 2))

    def _multiply(self, kind: str, a: Fragment, b: list[list[Int32]], sums: Accumulator) -> Accumulator:
        return [item for i, words in enumerate(b) for item in ptx.warp_multiply(kind, a, words, sums[4 * i :][:4])]

    def hold(self, queries: Int32) -> Any:
        """In registers, if they fit: fetching the queries for each tile doubles the load on shared memory."""
        return queries if self.few_registers else list(self._query_fragments(queries))

    def _query_fragments(self, queries: Int32) -> Iterator[list[list[Int32]]]:
        return islice(self._b_fragments(queries), QK_DIM // 16)

    def dots(self, keys: Sequence[Piece], scalings: list[KeyScaling], queries: Any) -> Accumulator:
        # An MMA takes four times as long to finish as to issue, so several chains run side by side.
        width, zeros = max(1, (16 if scalings[0].ratios else 32) // self.heads), [Float32(0)] * (self.heads // 2)
        chains: dict[tuple[int, int], Accumulator] = {}
        ahead, queries = (2, self._query_fragments(queries)) if self.few_registers else (4, queries)
        for step, ((piece, a), b) in enumerate(zip(_fragments(keys, ahead), queries, strict=True)):
            chain = piece.group, step % width
            chains[chain] = self._multiply(piece.kind, a, b, chains.get(chain, zeros))
        if not scalings[0].ratios:
            return [ptx.tree(add, terms) for terms in zip(*chains.values(), strict=True)]
        sums = zeros
        for (group, _), terms in chains.items():
            sums = [ptx.fma(term, scalings[i // 2 % 2].ratios[group], sums[i]) for i, term in enumerate(terms)]
        return sums

    def add_values(
        self, values: Sequence[Piece], ratios: Ratios, weights: Int32, outputs: list[Accumulator]
    ) -> list[Accumulator]:
        b, outputs = list(islice(self._b_fragments(weights), wgmma.STEPS_PER_ROW)), list(outputs)
        if ratios:
            b = [[_scaled("f16", words, factors) for words in step] for step, factors in zip(b, ratios, strict=True)]
        for index, (piece, a) in enumerate(_fragments(values, ahead=1 if self.few_registers else len(values))):
            part, step = _place(index, len(outputs))
            outputs[part] = self._multiply(piece.kind, a, b[step], outputs[part])
        return outputs


class WarpgroupProducts:
    """A takes the ratios. The conversions of one batch of MMAs overlap the batch before."""

    def __init__(self, heads: int, scaled: bool) -> None:
        self.heads = heads
        # What the dots come out multiplied by: the most that keeps 448 within f16, for the sake of small ratios.
        self.key_gain = 128.0 if scaled else 1.0

    def hold(self, queries: Int32) -> Any:
        return wgmma.descriptor(queries)

    def dots(self, keys: Sequence[Piece], scalings: list[KeyScaling], queries: Any) -> Accumulator:
        def scale(piece: Piece, a: Fragment) -> Fragment:
            ratios = [scaling.ratios[piece.group] * self.key_gain for scaling in scalings if scaling.ratios]
            return _scaled(piece.kind, a, [ptx.pack(piece.kind, r, r) for r in ratios] * 2) if ratios else a

        fragments, sums, step = _fragments(keys, ahead=4 if self.heads < 64 else 1), None, 0
        while batch := list(islice(fragments, 4)):
            for (piece, _), a in zip(batch, wgmma.begin([scale(*item) for item in batch]), strict=True):
                sums = wgmma.multiply(
                    piece.kind, a, wgmma.moved(queries, wgmma.step_offset(self.heads, step)), self.heads, sums
                )
                step += 1
            wgmma.commit()
        return wgmma.finish(sums or [])

    def add_values(
        self, values: Sequence[Piece], ratios: Ratios, weights: Int32, outputs: list[Accumulator]
    ) -> list[Accumulator]:
        def scale(step: int, a: Fragment) -> Fragment:
            return _scaled("f16", a, [ratios[step][i // 2] for i in range(4)]) if ratios else a

        b, outputs, index = wgmma.descriptor(weights), [ptx.pin(part) for part in outputs], 0
        fragments = _fragments(values, ahead=1 if ratios else 0)  # what the registers allow
        while batch := list(islice(fragments, 2)):
            part, first = _place(index, len(outputs))
            for step, a in enumerate(wgmma.begin([scale(first + i, a) for i, (_, a) in enumerate(batch)]), first):
                own_b = wgmma.moved(b, wgmma.step_offset(self.heads, step))
                outputs[part] = wgmma.multiply(batch[0][0].kind, a, own_b, self.heads, outputs[part])
            wgmma.commit()
            index += len(batch)
        return [wgmma.finish(part) for part in outputs]
