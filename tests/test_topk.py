import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from inputs import expected_picks, ints

import dsa_plugin
from dsa_plugin.topk.hopper import SAMPLE_JITTER

K = 2048


def shuffled(*parts):
    scores = torch.cat(parts)
    return scores[torch.randperm(len(scores))]


def crowded_cutoff(n, crowd):
    return torch.cat([-torch.rand(n - 1000 - crowd), torch.linspace(1, 1.0004, crowd), 5 + torch.rand(1000)])


def with_nan(n, share):
    bits = torch.randn(n).view(torch.int32)
    nan = torch.randperm(n)[: max(1, int(n * share))]
    bits[nan] = ints([0x7FC00000, -0x400000, 0x7F800001, -1], "cpu")[torch.arange(len(nan)) % 4]
    return bits.view(torch.float32)


def high_where_sampled(n):
    """Misleads the kernel's guess of the cutoff as far as is possible."""
    parts = torch.arange(256)
    return torch.randn(n).index_add(
        0, (parts << 24 | parts * SAMPLE_JITTER & 0xFFFFFF) * n >> 32, torch.full((256,), 50.0)
    )


PATTERNS = {
    "normal": torch.randn,
    "uniform": torch.rand,
    "plus 100": lambda n: torch.randn(n) + 100,
    "tiny": lambda n: torch.randn(n) * 1e-8,
    "subnormal": lambda n: torch.randn(n) * 1e-42,
    "any bits": lambda n: torch.randint(-(2**31), 2**31, (n,)).int().view(torch.float32),
    "bf16": lambda n: torch.randn(n).bfloat16().float(),
    "ascending": lambda n: torch.randn(n).sort().values,
    "descending": lambda n: torch.randn(n).sort(descending=True).values,
    "periodic": lambda n: (torch.arange(n) % 257).float(),
    "clusters": lambda n: torch.randint(3, (n,)) + 1e-6 * torch.randn(n),
    "crowd of 2049": lambda n: shuffled(crowded_cutoff(n, 2049)),
    "crowd of 4139": lambda n: shuffled(crowded_cutoff(n, min(4139, n - 1001))),
    "crowd ascending": lambda n: crowded_cutoff(n, min(4139, n - 1001)).sort().values,
    "high where sampled": high_where_sampled,
    "low where sampled": lambda n: -high_where_sampled(n),
    "nan, then low": lambda n: high_where_sampled(n).masked_fill(
        (torch.arange(n) < n // 2) & (torch.randn(n) < 2), torch.nan
    ),
    "plateau": lambda n: shuffled(torch.rand(100), torch.zeros(n - 100)),
    "all equal": torch.ones,
    "signed zeros": lambda n: torch.randn(n).sign() * 0,
    "infinities": lambda n: shuffled(torch.full((3000,), torch.inf), torch.randn(n - 3000)),
    "masked": lambda n: shuffled(torch.full((n - 1500,), -torch.inf), with_nan(1500, 0.5)),
    "one nan": lambda n: with_nan(n, 0),
    "mostly nan": lambda n: with_nan(n, 0.83),
    "all nan": lambda n: with_nan(n, 1),
}


def check(logits, lengths, k, backend, names=None, **options):
    out = torch.full((len(logits), k), 0x7FC00000, dtype=torch.int32, device=logits.device)
    assert dsa_plugin.topk(logits, ints(lengths, logits.device), k, out=out, backend=backend, **options) is out
    starts = options["starts"].tolist() if "starts" in options else [0] * len(lengths)
    expected = [expected_picks(row[s : s + max(n, 0)], k) for row, s, n in zip(logits, starts, lengths, strict=True)]
    wrong = (out != torch.stack(expected)).any(1).nonzero().flatten().tolist()
    assert not [names[row] if names else row for row in wrong]


@pytest.mark.parametrize("length", [5000, 8320, 65536])
def test_hard_distributions(target, length):
    logits = torch.stack([pattern(length) for pattern in PATTERNS.values()]).to(target.device)
    check(logits, [length] * len(logits), K, target.backend, list(PATTERNS))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 16, 40, 64, 133])
@pytest.mark.parametrize(("length", "k"), [(17_921, 4096), (200_003, K)])
def test_hard_distributions_at_each_cluster_size(rows, length, k):
    scores = torch.stack([pattern(length) for pattern in PATTERNS.values()]).cuda()
    for first in range(0, len(PATTERNS), rows):
        chosen = [(first + i) % len(PATTERNS) for i in range(rows)]
        check(scores[chosen], [length] * rows, k, "cute_dsl", [list(PATTERNS)[i] for i in chosen])


@pytest.mark.parametrize(("rows", "length"), [(64, 262_144), (4, 1 << 20), (70, 1 << 20)])
@pytest.mark.parametrize("draw", [torch.randn, torch.rand])
def test_long_rows(gpu_backend, rows, length, draw):
    check(draw(rows, length, device="cuda"), [length] * rows, K, gpu_backend)


def test_short_and_padded_rows(target):
    lengths = [1, 63, K - 1, K, K + 1, 16384, -1, 0]
    check(torch.randn(8, 16384, device=target.device), lengths, K, target.backend)


@pytest.mark.parametrize("repeats", [1, 12])
def test_scores_outside_the_window_never_win(target, repeats):
    starts, lengths = [0, 1, 2, 3, 7001, 5] * repeats, [3000, 30_001, 2047, 59_000, 12_345, 0] * repeats
    logits = torch.full((len(starts), 60_001), torch.inf, device=target.device)
    for row, start, length in zip(logits, starts, lengths, strict=True):
        row[start : start + length].normal_()
    check(logits, lengths, K, target.backend, starts=ints(starts, target.device))


def test_a_length_past_the_width_stops_there(target):
    check(torch.randn(2, 3000, device=target.device), [2**31 - 1, 3001], K, target.backend)


@pytest.mark.parametrize("page_size", [1, 32, 64, 128])
@pytest.mark.parametrize("repeats", [1, 20])
def test_slots_and_offsets(target, page_size, repeats):
    width = 64_000 if target.device == "cuda" else 5120
    lengths = ints([width, 100, 2500, 0] * repeats, target.device)
    logits = torch.randn(len(lengths), width, device=target.device)
    table = torch.randint(1 << 20, (len(lengths), width // page_size), dtype=torch.int32, device=target.device)
    offsets = table[:, 0]
    positions = torch.stack([expected_picks(row[:n], K) for row, n in zip(logits, lengths.tolist(), strict=True)])
    slots = table.gather(1, positions.clamp(min=0).long() // page_size) * page_size + positions % page_size
    paged = dsa_plugin.topk(logits, lengths, K, block_table=table, page_size=page_size, backend=target.backend)
    shifted = dsa_plugin.topk(logits, lengths, K, offsets=offsets, backend=target.backend)
    assert torch.equal(paged, slots.masked_fill(positions < 0, -1))
    assert torch.equal(shifted, (positions + offsets[:, None]).masked_fill(positions < 0, -1))


@given(
    lengths=st.lists(st.integers(-2, 50_000), min_size=1, max_size=5),
    k=st.integers(1, 4096),
    levels=st.sampled_from([2, 30, 1000, 10**6]),
    seed=st.integers(0, 999),
)
def test_any_lengths_k_and_amount_of_ties(target, lengths, k, levels, seed):
    scores = torch.randint(levels, (len(lengths), max(1, *lengths)), generator=torch.manual_seed(seed))
    check((scores - levels // 2).float().to(target.device), lengths, k, target.backend)


def test_more_rows_than_a_grid_dimension(gpu_backend):
    logits = torch.randn(70_000, 24, device="cuda")
    picks = dsa_plugin.topk(logits, ints([24] * len(logits), "cuda"), 4, backend=gpu_backend)
    assert torch.equal(picks.long(), logits.sort(descending=True, stable=True).indices[:, :4].sort().values)
