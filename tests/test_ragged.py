"""`select_tokens` with `query_starts`."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from inputs import Indexer, indexer, ints

import dsa_plugin
from dsa_plugin.selection import ragged
from dsa_plugin.selection.groups import group_rows

K = 64


class Prefill:
    """Requests of `cached` and `new` tokens, and the same rows as a decode batch with one request a row."""

    def __init__(self, cached, new, device, padding=0, **formats):
        lengths = [old + added for old, added in zip(cached, new, strict=True)]
        keys, queries = indexer(lengths, device, **formats), indexer([0] * (sum(new) + padding), device, **formats)
        q = tuple(part[:, 0] for part in queries.q) if isinstance(queries.q, tuple) else queries.q[:, 0]
        self.inputs = q, keys.kv_cache, queries.weights, keys.context_lens, keys.block_table
        self.options = {"index_format": keys.index_format}
        self.query_starts = ints([0, *itertools.accumulate(new)], device)
        visible = [old + j + 1 for old, added in zip(cached, new, strict=True) for j in range(added)]
        requests = [i for i, added in enumerate(new) for _ in range(added)] + [0] * padding
        self.by_row = Indexer(
            queries.q, keys.kv_cache, queries.weights, ints(visible + [0] * padding, device), keys.block_table[requests]
        )

    def select(self, k=K, **options):
        return dsa_plugin.select_tokens(*self.inputs, k, query_starts=self.query_starts, **self.options, **options)

    def check(self, **options):
        assert torch.equal(self.select(**options), dsa_plugin.select_tokens(*self.by_row, K, **self.options, **options))


@pytest.mark.parametrize(("keys", "queries"), [("fp8", "fp8"), ("mxfp4", "fp8"), ("mxfp4", "mxfp4"), ("split8", "fp8")])
def test_prefill_picks_what_decoding_would(target, keys, queries):
    batch = Prefill([600, 0, 55, 9], [11, 1, 0, 17], target.device, 3, index_format=keys, query_format=queries)
    batch.check(backend=target.backend)
    offsets = torch.arange(32, dtype=torch.int32, device=target.device) * 1000
    batch.check(backend=target.backend, returns="positions", offsets=offsets)


@pytest.mark.parametrize("chunk_bytes", [1, 200_000])
def test_picks_do_not_depend_on_the_chunks(target, monkeypatch, chunk_bytes):
    batch = Prefill([300, 70], [19, 20], target.device)
    whole = batch.select(backend=target.backend)
    monkeypatch.setattr(ragged, "CHUNK_BYTES", chunk_bytes)
    assert torch.equal(batch.select(backend=target.backend), whole)


@given(
    new=st.lists(st.integers(0, 40), min_size=1, max_size=9),
    skipped=st.integers(0, 3),
    padding=st.integers(0, 20),
    size=st.integers(1, 8),
)
def test_groups_hold_each_row_once_with_its_request_and_length(new, skipped, padding, size):
    starts = list(itertools.accumulate(new, initial=skipped))
    lengths = [100 * i + added for i, added in enumerate(new)]
    rows = starts[-1] + padding
    groups = group_rows(ints(starts, "cpu"), ints(lengths, "cpu"), rows, size).tolist()
    members = [[first + j, request, seen] for request, first, *own in groups for j, seen in enumerate(own) if seen]
    assert members == [[starts[i] + j, i, 100 * i + j + 1] for i, added in enumerate(new) for j in range(added)]
    assert all(0 <= first <= max(rows - size, 0) for _, first, *_ in groups)


@pytest.mark.parametrize(
    ("cached", "new", "padding"), [([90], [1], 0), ([0, 200], [2, 3], 1), ([70] * 9, [1] * 9, 0), ([5, 99], [8, 9], 9)]
)
def test_few_rows_and_groups_that_reach_back(target, cached, new, padding):
    batch = Prefill(cached, new, target.device, padding)
    batch.check(backend=target.backend)
    offsets = torch.arange(sum(new) + padding, dtype=torch.int32, device=target.device)
    batch.check(backend=target.backend, returns="positions", offsets=offsets)


def test_rows_before_the_first_request_pick_nothing(target):
    batch = Prefill([300, 70], [19, 5], target.device)
    whole = batch.select(backend=target.backend)
    batch.query_starts[0] = 10
    later = batch.select(backend=target.backend)
    assert (later[:10] == -1).all()
    assert torch.equal(later[10:], whole[10:])


def test_rows_without_requests_pick_nothing():
    q, cache, weights, lengths, table = Prefill([5], [3], "cpu").inputs
    picks = dsa_plugin.select_tokens(q, cache, weights, lengths[:0], table[:0], K, query_starts=ints([0], "cpu"))
    assert picks.tolist() == [[-1] * K] * 3


@pytest.mark.gpu
@pytest.mark.parametrize(("cached", "new"), [((1 << 20) - 8192, 8192), (0, 150_000)])
def test_the_workspace_is_bounded(cached, new):
    keys, queries = indexer([cached + new], "cuda", heads=64), indexer([0], "cuda", new, 64)
    out, starts = torch.empty(new, 2048, dtype=torch.int32, device="cuda"), ints([0, new], "cuda")
    inputs = keys._replace(q=queries.q[0], weights=queries.weights)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    dsa_plugin.select_tokens(*inputs, 2048, query_starts=starts, out=out)
    assert torch.cuda.max_memory_allocated() - before <= 512 << 20
    last = keys._replace(q=queries.q[:, -1:], weights=queries.weights[-1:])
    assert torch.equal(out[-1:], dsa_plugin.select_tokens(*last, 2048))
