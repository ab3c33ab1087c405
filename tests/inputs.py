"""Seeded inputs and plain restatements of the three stages, independent of the library's references."""

from typing import NamedTuple

import torch

import dsa_plugin
from dsa_plugin.logits.op import paged_mqa_logits

SCALE = 576**-0.5


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def mxfp4_values(codes, scale_bytes):
    """Of uint8 `[..., dim / 2]` and `[..., 4]`."""
    table = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64, device=codes.device)
    values = torch.cat([table, -table])[torch.stack([codes % 16, codes // 16], -1).flatten(-2).long()]
    return values * (2 ** (scale_bytes.double() - 127)).repeat_interleave(32, -1)[..., : values.shape[-1]]


def split8_values(pages, page_size):
    """Of uint8 `[pages, bytes]`."""
    plane = (pages.shape[1] - 4 * page_size) // 2
    high, scales, low = (
        part.unflatten(1, (page_size, -1)).flatten(0, 1) for part in pages.split([plane, 4 * page_size, plane], 1)
    )
    high, low = (torch.cat([part // 16, part % 16], 1).double() for part in (high, low))
    return (16 * ((high + 8) % 16 - 8) + low) * scales.view(torch.float32)


class Indexer(NamedTuple):
    q: torch.Tensor | tuple[torch.Tensor, torch.Tensor]
    kv_cache: torch.Tensor
    weights: torch.Tensor
    context_lens: torch.Tensor
    block_table: torch.Tensor

    @property
    def capacity(self):
        return self.block_table.shape[1] * self.kv_cache.shape[1]

    @property
    def query_shape(self):
        """`[B, n, H, dim]`."""
        return (*self.q[1].shape, 2 * self.q[0].shape[3]) if isinstance(self.q, tuple) else self.q.shape

    @property
    def index_format(self):
        if not isinstance(self.q, tuple) and self.q.dtype == torch.int8:
            return "split8"
        return "fp8" if self.kv_cache.shape[3] == self.query_shape[3] + 4 else "mxfp4"

    @property
    def row_lengths(self):
        next_n, lengths = self.query_shape[1], self.context_lens.tolist()
        if self.context_lens.dim() == 2:
            return [max(0, length) for request in lengths for length in request]
        return [max(0, length - next_n + j + 1) for length in lengths for j in range(next_n)]

    def logits(self, schedule=None, **options):
        if self.index_format == "split8":
            return paged_mqa_logits("split8", *self, schedule, self.capacity, **options)
        op = dsa_plugin.fp8_paged_mqa_logits if self.index_format == "fp8" else dsa_plugin.fp4_paged_mqa_logits
        return op(*self, schedule, self.capacity, **options)

    def query_values(self, row):
        place = divmod(row, self.query_shape[1])
        if isinstance(self.q, tuple):
            return mxfp4_values(self.q[0][place], self.q[1][place][:, None].view(torch.uint8))
        return self.q[place].double()

    def key_values(self, row):
        length, page_size, width = self.row_lengths[row], self.kv_cache.shape[1], self.kv_cache.shape[3] - 4
        pages = self.block_table[row // self.query_shape[1], : -(-length // page_size)]
        pages = self.kv_cache[pages.long()].flatten(1)
        if self.index_format == "split8":
            return split8_values(pages, page_size)[:length]
        codes, scales = pages[:, : width * page_size].reshape(-1, width), pages[:, width * page_size :].reshape(-1, 4)
        if self.index_format == "mxfp4":
            return mxfp4_values(codes, scales)[:length]
        return (codes.view(torch.float8_e4m3fn).double() * scales.view(torch.float32))[:length]

    def expected_logits(self, row):
        return self.weights[row].double() @ (self.query_values(row) @ self.key_values(row).T).relu()


def indexer(
    lengths, device, next_n=1, heads=32, page_size=64, capacity=None, *, index_format="fp8", query_format="fp8", dim=128
):
    """Shuffled pages. All that lies past a length is poison: NaN in the cache, and wild entries in the table."""
    context_lens = ints(lengths, device)
    longest = (context_lens.amax(1) if context_lens.dim() == 2 else context_lens).clamp(min=0)
    columns = -(-(capacity or max([1, *longest.tolist()])) // page_size)
    used = torch.arange(columns, device=device) * page_size < longest[:, None]
    cache = dsa_plugin.new_index_cache(
        int(used.sum()) + 1, page_size, device, index_format=index_format, dim=dim
    ).fill_(255)
    table = torch.full(used.shape, 2**30, dtype=torch.int32, device=device)
    table[used] = torch.randperm(len(cache) - 1, device=device).int() + 1
    request, position = (torch.arange(columns * page_size, device=device) < longest[:, None]).nonzero().T
    slots = table[request, position // page_size] * page_size + position % page_size
    dsa_plugin.write_index_keys(cache, slots, torch.randn(len(slots), dim, device=device), index_format=index_format)
    q = torch.randn(len(lengths), next_n, heads, dim, device=device)
    weights = torch.randn(len(lengths) * next_n, heads, device=device)
    if query_format == "fp8":
        q, weights = dsa_plugin.quantize_index_queries(q, weights, index_format=index_format)
    else:
        q = dsa_plugin.quantize_mxfp4_queries(q)
    return Indexer(q, cache, weights, context_lens, table)


def expected_picks(scores, k):
    """Ascending positions of one row's best: NaN last, ties to the lower position, then -1."""
    scores = scores.double().clamp(min=-1e300).nan_to_num(-torch.inf, torch.inf) + 0.0
    best = scores.sort(descending=True, stable=True).indices[:k].sort().values.int()
    return torch.cat([best, best.new_full((k - len(best),), -1)])


def kv_cache(slots, kv_format, device, magnitudes=1.0):
    cache = dsa_plugin.new_kv_cache(slots, kv_format, device)
    dsa_plugin.write_kv(cache, torch.arange(slots, device=device), torch.randn(slots, 576, device=device) * magnitudes)
    return cache


def expected_attention(q, cache, indices, scale=SCALE):
    out = torch.zeros(*q.shape[:2], 512, dtype=torch.float64, device=q.device)
    for row, picks in enumerate(indices):
        tokens = cache[picks[picks >= 0].long(), 0]
        if cache.dtype == torch.uint8:
            scales = tokens[:, 512:528].view(torch.float32).repeat_interleave(128, 1)
            latent = tokens[:, :512].view(torch.float8_e4m3fn).double() * scales
            tokens = torch.cat([latent, tokens[:, 528:].view(torch.bfloat16).double()], 1)
        out[row] = (q[row].double() @ tokens.double().T * scale).softmax(1) @ tokens[:, :512].double()
    return out


def relative_error(actual, expected):
    """The worst row's; infinite for a NaN, or where zeros were expected and not given."""
    difference = (actual.double() - expected).flatten(1).norm(dim=1)
    return (difference / expected.flatten(1).norm(dim=1).clamp(min=1e-300)).nan_to_num(torch.inf).max().item()
