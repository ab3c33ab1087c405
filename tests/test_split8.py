"""`split8` keys: exact logits from both planes, and selection in two passes."""

import pytest
import test_logits as logits
import torch
from inputs import expected_picks, indexer, ints
from test_chain import captured, replay_on_a_busy_gpu

import dsa_plugin
from dsa_plugin.formats.split8 import ONE_PASS_LENGTH

K = 2048
LONG = ONE_PASS_LENGTH + 3001


def split8(lengths, device, *shape, **options):
    return indexer(lengths, device, *shape, index_format="split8", **options)


def select(inputs, backend, k=K, returns="positions", **options):
    return dsa_plugin.select_tokens(*inputs, k, index_format="split8", returns=returns, backend=backend, **options)


def rewrite(inputs, request, keys):
    positions, page_size = torch.arange(len(keys), device=inputs.weights.device), inputs.kv_cache.shape[1]
    slots = inputs.block_table[request, positions // page_size] * page_size + positions % page_size
    dsa_plugin.write_index_keys(inputs.kv_cache, slots, keys.to(slots.device), index_format=inputs.index_format)


def plain_two_passes(inputs, row, k):
    """The documented rule, restated on values."""
    keys, q, weights = inputs.key_values(row), inputs.query_values(row), inputs.weights[row].double()
    scales = keys.abs().amax(1, keepdim=True) / 127
    scanned = weights @ (q @ ((((keys / scales).round() // 16) * 16 + 8) * scales).T).relu()
    best = expected_picks(scanned, k).long()
    spread = torch.stack([weights.clamp(min=0) @ q, weights.clamp(max=0) @ q]).norm()
    # A geometric mean, with a logarithm that is straight between the powers of two.
    fractions, exponents = scales[best].frexp()
    logarithm = (exponents + 2 * fractions - 2).mean()
    floor = scanned[best].min() - 1.25 * 16 / 12**0.5 * 2 ** logarithm.floor() * (1 + logarithm % 1) * spread
    return expected_picks(inputs.expected_logits(row).masked_fill(scanned < floor, torch.nan), k)


def check(inputs, backend, k=K):
    """Rounding may move a token across the floor or the cutoff."""
    picks = select(inputs, backend, k)
    for row, length in enumerate(inputs.row_lengths):
        twice = length > ONE_PASS_LENGTH and inputs.query_shape[1] == 1 and backend != "triton"
        expected = plain_two_passes(inputs, row, k) if twice else expected_picks(inputs.expected_logits(row), k)
        valid = picks[row, : min(length, k)]
        assert (valid.diff() > 0).all()
        assert (picks[row, len(valid) :] == -1).all()
        assert torch.isin(valid, expected, invert=True).sum() <= (2 + k // 1000 if twice else 1)
    return picks


HARD_KEYS = {
    "near-duplicates": lambda n: torch.randn(128) + 0.05 * torch.randn(n, 128),
    "few clusters": lambda n: torch.randn(3, 128)[torch.randint(3, (n,))] + 0.1 * torch.randn(n, 128),
    "rising": lambda n: torch.randn(n, 128) * torch.linspace(0.01, 4, n)[:, None],
    "mostly NaN": lambda n: torch.randn(n, 128).masked_fill(torch.rand(n, 1) < 0.98, torch.nan),
}


@pytest.mark.parametrize(("heads", "next_n", "page_size"), [(32, 1, 64), (16, 3, 128), (64, 5, 32)])
def test_logits(target, heads, next_n, page_size):
    logits.check(split8([700, 0, 65], target.device, next_n, heads, page_size), target.backend)


def test_the_largest_dots_are_exact(target):
    inputs = split8([2], target.device)
    rewrite(inputs, 0, torch.tensor([[127.0], [-127.0]]).repeat(1, 128))
    inputs.q.fill_(-128), inputs.weights.fill_(1)
    assert inputs.logits(backend=target.backend)[0, :2].tolist() == [0, 32 * 128 * 128 * 127]


@pytest.mark.parametrize(("heads", "page_size", "k"), [(32, 64, K), (64, 64, 4096), (16, 32, 100)])
def test_long_rows_take_two_passes_and_short_ones_one(target, heads, page_size, k):
    check(split8([LONG, 0, 3000, 50], target.device, 1, heads, page_size), target.backend, k)


def test_the_last_length_of_one_pass(target):
    check(split8([ONE_PASS_LENGTH, ONE_PASS_LENGTH + 1], target.device), target.backend)


def test_draft_tokens_take_one_pass(target):
    check(split8([LONG], target.device, 2), target.backend)


@pytest.mark.parametrize("name", HARD_KEYS)
def test_hard_keys_keep_more_picks_than_fp8(target, name):
    keys, q = HARD_KEYS[name](45_003).to(target.device), torch.randn(1, 1, 32, 128, device=target.device)
    weights, kept = torch.randn(1, 32, device=target.device), {}
    unquantized = expected_picks(weights[0] @ (q[0, 0] @ keys.T).relu(), K)
    for index_format in ("fp8", "split8"):
        codes, gates = dsa_plugin.quantize_index_queries(q, weights, index_format=index_format)
        inputs = indexer([len(keys)], target.device, index_format=index_format)._replace(q=codes, weights=gates)
        rewrite(inputs, 0, keys)
        picks = expected_picks(inputs.expected_logits(0), K) if index_format == "fp8" else check(inputs, target.backend)
        kept[index_format] = torch.isin(picks, unquantized).sum()
    assert kept["split8"] >= kept["fp8"]


def test_ties_go_to_the_lower_position(target):
    inputs = split8([LONG], target.device)
    inputs.weights.zero_()
    assert select(inputs, target.backend)[0].tolist() == list(range(K))


def test_slots_and_offsets(target):
    inputs = split8([LONG, 2500], target.device)
    positions, offsets = select(inputs, target.backend), ints([7, 100_000], target.device)
    slots = inputs.block_table.gather(1, positions.long() // 64) * 64 + positions % 64
    assert torch.equal(select(inputs, target.backend, returns="slots"), slots)
    assert torch.equal(select(inputs, target.backend, offsets=offsets), positions + offsets[:, None])


def test_e4m3_queries_are_rounded_to_int8(target):
    inputs = split8([3000], target.device)
    q, weights = dsa_plugin.quantize_index_queries(inputs.q, inputs.weights)
    exact = (weights.double() @ (q[0, 0].double() @ inputs.key_values(0).T).relu())[0]
    picks = select(inputs._replace(q=q, weights=weights), target.backend, 512)
    assert torch.isin(picks, expected_picks(exact, 512)).float().mean() > 0.98


def test_queries_of_another_format_are_refused():
    inputs = split8([70], "cpu")
    with pytest.raises(ValueError, match="int8"):
        dsa_plugin.select_tokens(*inputs, K)
    with pytest.raises(ValueError, match="q is MXFP4, expected one tensor with split8 keys"):
        select(inputs._replace(q=dsa_plugin.quantize_mxfp4_queries(inputs.q)), "torch")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gaussian", *HARD_KEYS])
@pytest.mark.parametrize("length", [40_001, 1 << 20])
def test_picks_do_not_depend_on_the_batch(name, length):
    inputs = split8([length], "cuda", 1, 64)
    if name in HARD_KEYS:
        rewrite(inputs, 0, HARD_KEYS[name](length))
    alone = check(inputs, "cute_dsl")
    for rows in (20, 64, 140):
        batch = (t if t is inputs.kv_cache else t.repeat_interleave(rows, 0) for t in inputs)
        assert (select(batch, "cute_dsl") == alone).all()


@pytest.mark.gpu
@pytest.mark.timeout(120, method="thread")
@pytest.mark.parametrize("batch", [3, 70])
def test_a_graph_follows_lengths_on_a_busy_gpu(batch):
    inputs = split8([60_000] * batch, "cuda", capacity=163_840)
    graph, results = captured(lambda: [select(inputs, "cute_dsl"), select(inputs, "cute_dsl")])
    inputs.context_lens[:2] = ints([9000, LONG], "cuda")
    assert replay_on_a_busy_gpu(graph, results, 300) == 0
    assert torch.equal(results[1], check(inputs, "cute_dsl"))
