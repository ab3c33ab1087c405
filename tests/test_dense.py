from typing import NamedTuple

import pytest
import torch
from inputs import SCALE, expected_attention, ints, kv_cache, relative_error
from test_bad_input import faults
from test_chain import captured, replay_on_a_busy_gpu

import dsa_plugin

# As for sparse attention. fp16 keeps three more bits than bf16.
TOLERANCE = {"fp8": 2.4e-3, "bf16": 3e-3, "fp16": 5e-4}
every_format = pytest.mark.parametrize("kv_format", TOLERANCE)
# On Hopper, more than 64 heads read 16-bit pages through a tensor map.
few_heads_and_many = pytest.mark.parametrize("heads", [12, 72])


class Dense(NamedTuple):
    q: torch.Tensor
    kv_cache: torch.Tensor
    context_lens: torch.Tensor
    block_table: torch.Tensor

    def slots(self, request, length):
        page_size, position = self.kv_cache.shape[1], torch.arange(max(0, length), device=self.q.device)
        return self.block_table[request, position // page_size] * page_size + position % page_size

    def expected(self):
        next_n, tokens, rows = self.q.shape[1], self.kv_cache.flatten(0, 1), []
        for request, stored in enumerate(self.context_lens.tolist()):
            lengths = stored if isinstance(stored, list) else range(stored - next_n + 1, stored + 1)
            rows += [
                expected_attention(q[None], tokens, self.slots(request, length)[None])
                for q, length in zip(self.q[request], lengths, strict=True)
            ]
        return torch.cat(rows)

    def attend(self, backend, **options):
        return dsa_plugin.mla_decode(*self, SCALE, backend=backend, **options)

    def check(self, backend, tolerance=None):
        out = self.attend(backend)
        assert (out.shape, out.dtype) == ((*self.q.shape[:3], 512), self.q.dtype)
        kv_format = {torch.uint8: "fp8", torch.bfloat16: "bf16", torch.float16: "fp16"}[self.kv_cache.dtype]
        assert relative_error(out.flatten(0, 1), self.expected()) < (tolerance or TOLERANCE[kv_format])


def dense(lengths, device, kv_format="bf16", next_n=1, heads=16, page_size=64, spare_pages=1):
    """Shuffled pages. All that lies past a request's length is poison: NaN in the cache, and wild table entries."""
    context_lens = ints(lengths, device)
    longest = context_lens.view(len(lengths), -1).amax(1).clamp(min=0)
    columns = -(-int(longest.max()) // page_size) + spare_pages
    used = torch.arange(columns, device=device) * page_size < longest[:, None]
    table = torch.full(used.shape, 2**30, dtype=torch.int32, device=device)
    table[used] = torch.randperm(int(used.sum()), device=device).int() + 1
    cache = dsa_plugin.new_kv_cache((int(used.sum()) + 1) * page_size, kv_format, device)
    cache.view(torch.uint8).fill_(255)
    q = torch.randn(len(lengths), next_n, heads, 576, device=device)
    inputs = Dense(
        q.half() if kv_format == "fp16" else q.bfloat16(), cache.unflatten(0, (-1, page_size)), context_lens, table
    )
    slots = torch.cat([inputs.slots(request, length) for request, length in enumerate(longest.tolist())])
    dsa_plugin.write_kv(cache, slots, torch.randn(len(slots), 576, device=device))
    return inputs


@every_format
@pytest.mark.parametrize(
    ("next_n", "heads"), [(1, 4), (1, 16), (3, 8), (4, 16), (2, 50), (8, 16), (1, 128), (3, 64), (2, 128)]
)
def test_heads_and_query_tokens(target, kv_format, next_n, heads):
    """The query tokens straddle the ends of tiles, and the shortest requests have rows that see nothing."""
    dense([1, 2, 64, 65, 0, 130, 700, -3], target.device, kv_format, next_n, heads).check(target.backend)


@pytest.mark.parametrize("requests", [32, 33, 256])
def test_batches_on_both_sides_of_a_launch_for_the_splits(target, requests):
    dense([*range(requests - 1), 1500], target.device, "fp8", heads=4).check(target.backend)


def test_split_requests_throughout_a_large_batch(target):
    """A block of the merge takes several heads, of which only some have splits."""
    requests = 600 if target.device == "cuda" else 12
    dense([900 if i % 5 == 1 else i % 3 for i in range(requests)], target.device, heads=128).check(target.backend)


@every_format
@few_heads_and_many
@pytest.mark.parametrize("page_size", [1, 16, 48, 192, 256])
def test_any_page_size(target, kv_format, heads, page_size):
    dense([300, 49], target.device, kv_format, 2, heads // 2, page_size).check(target.backend)


@every_format
def test_a_length_for_each_row(target, kv_format):
    inputs = dense([[500, 3, 0, 260], [0, -1, 0, 0], [64, 64, 64, 64]], target.device, kv_format, 4, 4)
    inputs.q[0, 2], inputs.q[1] = torch.finfo(inputs.q.dtype).max, torch.nan
    inputs.check(target.backend)


def test_a_query_token_is_hidden_from_those_before_it(target):
    inputs = dense([129], target.device, next_n=4, heads=4)
    before = inputs.attend(target.backend)
    inputs.kv_cache[inputs.block_table[0, 2], 0] = inputs.q[0].sum((0, 1))
    changed = (inputs.attend(target.backend) - before).float().abs().amax((0, 2, 3)) > 0.01
    assert changed.tolist() == [False, False, False, True]


@every_format
def test_a_long_request_among_short_ones_with_rising_scores(target, kv_format):
    """It takes many splits, whose peaks differ widely."""
    length = 80_001 if target.device == "cuda" else 3000
    inputs = dense([5, length, *[70] * 33], target.device, kv_format, heads=8)
    tokens = (
        torch.randn(length, 576, device=target.device) * torch.linspace(0.1, 6, length, device=target.device)[:, None]
    )
    dsa_plugin.write_kv(inputs.kv_cache.flatten(0, 1), inputs.slots(1, length), tokens)
    inputs.check(target.backend, 1.25 * TOLERANCE[kv_format])


@pytest.mark.parametrize("query_size", [0, 1e-4, 65_504])
@pytest.mark.parametrize("heads", [4, 32])
def test_fp16_values_at_their_maximum(target, query_size, heads):
    inputs = dense([50, 333, 1000], target.device, "fp16", 2, heads)
    inputs.kv_cache.copy_(inputs.kv_cache.sign() * 65_504)
    inputs.kv_cache[..., :128], inputs.kv_cache[..., 128:256] = 65_504, -65_504
    inputs.q.copy_(inputs.q.sign() * query_size)
    if query_size > 1:  # The latent scores are so large that float32 cannot rank close ones.
        inputs.q[..., 1:], inputs.kv_cache[..., 0] = 0, inputs.kv_cache[..., 300]
    inputs.check(target.backend, 2e-3)


@every_format
@few_heads_and_many
def test_a_page_outside_the_cache_holds_no_tokens(target, kv_format, heads):
    """The requests are many enough to stay whole, so that a stage is filled again after the bad page."""
    inputs = dense([384] * (66 if target.device == "cuda" else 2), target.device, kv_format, heads=heads)
    shorter = inputs._replace(context_lens=inputs.context_lens - 64, block_table=inputs.block_table[:, [0, 2, 3, 4, 5]])
    for page in (-1, len(inputs.kv_cache)):
        inputs.block_table[:, 1] = page
        assert relative_error(inputs.attend(target.backend)[:, 0], shorter.expected()) < TOLERANCE[kv_format]


def test_pages_that_are_one_in_memory(target):
    q, cache, lengths, table = dense([192], target.device, heads=72)
    Dense(q, cache[1:2].expand_as(cache), lengths, table).check(target.backend)


def test_a_length_past_the_table_stops_there(target):
    inputs = dense([128], target.device, spare_pages=0)
    longer = inputs._replace(context_lens=ints([2**31 - 1], target.device))
    assert torch.equal(longer.attend(target.backend), inputs.attend(target.backend))


@every_format
@few_heads_and_many
@pytest.mark.parametrize("spaced_dim", [1, 2], ids=["pages", "tokens"])
def test_views(target, kv_format, heads, spaced_dim):
    inputs = dense([200, 0, 70], target.device, kv_format, 2, heads)
    q, cache, lengths, table = inputs
    views = Dense(
        torch.cat([q, q * torch.nan], 2)[:, :, :heads],
        torch.stack([cache * 0, cache], spaced_dim).select(spaced_dim, 1),
        torch.stack([lengths, lengths * 0], 1)[:, 0],
        torch.cat([table * 0, table], 1)[:, table.shape[1] :],
    )
    assert torch.equal(views.attend(target.backend), inputs.attend(target.backend))


def test_no_requests(target):
    q, cache, lengths, table = dense([5], target.device)
    assert Dense(q[:0], cache, lengths[:0], table[:0]).attend(target.backend).shape == (0, 1, 16, 512)


def test_torch_compile_keeps_one_graph(target):
    inputs = dense([70], target.device)
    compiled = torch.compile(inputs.attend, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(target.backend), inputs.attend(target.backend))


def test_every_fault_is_listed():
    q, cache, lengths, table = dense([5], "cpu", "fp8", next_n=33, heads=1)
    assert faults(
        dsa_plugin.mla_decode, q.half(), cache[..., :528], lengths.long(), table.repeat(1, 2**13 + 1), 1.0
    ) == [
        "q.dtype is torch.float16, expected torch.bfloat16",
        "kv_cache.shape is [2, 64, 1, 528], expected [pages, page_size, 1, 656]",
        "context_lens.dtype is torch.int64, expected torch.int32",
        "next_n is 33, expected 1 to 32",
        "the tokens in a row of block_table is 1048704, expected 1 to 1048576",
    ]


def test_sparse_attention_refuses_an_fp16_cache():
    arguments = torch.zeros(1, 8, 576).bfloat16(), kv_cache(4, "fp16", "cpu"), ints([[0]], "cpu"), 1.0
    assert faults(dsa_plugin.sparse_mla, *arguments) == ["kv_cache.dtype is torch.float16, expected torch.bfloat16"]


@pytest.mark.gpu
@pytest.mark.timeout(120, method="thread")
@every_format
@pytest.mark.parametrize("heads", [16, 32])
def test_a_graph_follows_lengths_and_repeats_on_a_busy_gpu(kv_format, heads):
    inputs = dense([20_000] * 5, "cuda", kv_format, 4, heads)
    graph, results = captured(lambda: [inputs.attend("cute_dsl"), inputs.attend("cute_dsl", use_pdl=False)])
    for lengths in ([20_000, 1, 0, 4097, 66], [0] * 5, [19_999] * 5):
        inputs.context_lens.copy_(ints(lengths, "cuda"))
        assert replay_on_a_busy_gpu(graph, results, 200) == 0
        assert torch.equal(*results)
        assert relative_error(results[0].flatten(0, 1), inputs.expected()) < TOLERANCE[kv_format]


@pytest.mark.gpu
@pytest.mark.parametrize("kv_format", ["bf16", "fp16"])
@pytest.mark.parametrize("heads", [32, 64])
def test_as_accurate_as_flash_mla(kv_format, heads):
    flash_mla = pytest.importorskip("flash_mla")
    inputs = dense([8192, 1000, 70], "cuda", kv_format, next_n=2, heads=heads, spare_pages=0)
    q, cache, lengths, table = inputs
    theirs = flash_mla.flash_mla_with_kvcache(
        *(q, cache.nan_to_num(), table % 2**30, lengths, 512, flash_mla.get_mla_metadata()[0]),
        softmax_scale=SCALE,
        causal=True,
        use_legacy=True,
    )[0]
    their_error = relative_error(theirs.flatten(0, 1), inputs.expected())
    assert their_error < 0.01
    inputs.check("cute_dsl", 1.25 * their_error)
