"""A fleet upgrades node by node, so a request's pages may come from the other kind of node. On a Hopper GPU."""

import importlib.util

import pytest
import torch
from prologue_inputs import index_inputs, poisoned
from test_stock_bytes import stock_index, stock_kv

import dsa_plugin

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(importlib.util.find_spec("sglang") is None, reason="needs SGLang"),
]
PAGE, PAGES, TOP_K, SOFTMAX_SCALE = 64, 96, 2048, 0.06
# The request changes nodes in the middle of a page. Its last tokens are the queries.
TOKENS, HANDED_OVER, QUERIES = PAGES * PAGE - 5, 90 * PAGE + 17, 4


class StockNode:
    write_index, write_kv = staticmethod(stock_index), staticmethod(stock_kv)

    @staticmethod
    def select(q, index_cache, weights, lengths, table):
        import deep_gemm

        schedule = deep_gemm.get_paged_mqa_logits_metadata(lengths, PAGE, deep_gemm.get_num_sms())
        inputs = q, index_cache, weights, lengths, table, schedule, PAGES * PAGE
        logits = deep_gemm.fp8_paged_mqa_logits(*inputs, clean_logits=False)
        unseen = torch.arange(PAGES * PAGE, device="cuda") >= lengths
        return logits.masked_fill(unseen, -torch.inf).topk(TOP_K).indices

    @staticmethod
    def attend(q, kv_cache, slots):
        from sglang.kernels.ops.attention.flash_mla_interface import flash_mla_with_kvcache, get_mla_metadata

        pages = kv_cache.view(torch.float8_e4m3fn).unflatten(0, (-1, PAGE))
        inputs = q[:, None], pages, None, None, 512, get_mla_metadata()[0]
        options = {"softmax_scale": SOFTMAX_SCALE, "is_fp8_kvcache": True, "indices": slots[:, None]}
        return flash_mla_with_kvcache(*inputs, **options)[0][:, 0]


class PluginNode:
    write_index, write_kv = staticmethod(dsa_plugin.prepare_index), staticmethod(dsa_plugin.store_fp8_kv)

    @staticmethod
    def select(*inputs):
        return dsa_plugin.select_tokens(*inputs, TOP_K, returns="positions", backend="cute_dsl")

    @staticmethod
    def attend(q, kv_cache, slots):
        return dsa_plugin.sparse_mla(q, kv_cache, slots, SOFTMAX_SCALE, backend="cute_dsl")


each_direction = pytest.mark.parametrize(
    ("sender", "receiver"), [(StockNode, PluginNode), (PluginNode, StockNode)], ids=["to-plugin", "to-stock"]
)


def normal(*shape):
    return torch.randn(shape, device="cuda").bfloat16()


@pytest.fixture
def pages():
    return 1 + torch.randperm(PAGES, device="cuda")


@pytest.fixture
def slots(pages):
    return (pages[:, None] * PAGE + torch.arange(PAGE, device="cuda")).flatten()[:TOKENS]


def shares(first, second):
    return (first, slice(HANDED_OVER)), (second, slice(HANDED_OVER, None))


@each_direction
@pytest.mark.parametrize(("heads", "interleaved"), [(64, False), (32, True)], ids=["deepseek", "glm"])
def test_index_pages(sender, receiver, pages, slots, heads, interleaved):
    """The receiver's own queries meet the sender's keys, so the two must also agree on RoPE and the rotation."""
    # Keys of one size, or the largest would be picked whatever their direction.
    inputs = index_inputs(TOKENS, heads, "cuda") | {"q": normal(TOKENS, heads, 128), "keys": normal(TOKENS, 128)}
    inputs["slots"], cos_sin = slots, inputs.pop("cos_sin")
    lengths = torch.arange(TOKENS - QUERIES + 1, TOKENS + 1, dtype=torch.int32, device="cuda")[:, None]

    def picks(first, second):
        cache = poisoned(dsa_plugin.new_index_cache(PAGES + 1, device="cuda"))
        for node, rows in shares(first, second):
            own = {name: tensor[rows].clone() for name, tensor in inputs.items()}
            q, weights = node.write_index(**own, cos_sin=cos_sin, kv_cache=cache, interleaved=interleaved)
        queries = q[-QUERIES:].unsqueeze(1)
        return second.select(queries, cache, weights[-QUERIES:], lengths, pages.int().repeat(QUERIES, 1)).long()

    for moved, stayed in zip(picks(sender, receiver), picks(sender, sender), strict=True):
        assert torch.isin(stayed, moved).float().mean() > 0.99


@each_direction
def test_kv_pages(sender, receiver, slots):
    latent, rope, q = normal(TOKENS, 512), normal(TOKENS, 64), normal(QUERIES, 64, 576)
    # Each group of values gets a scale of its own.
    latent *= torch.tensor([0.25, 2, 0.5, 1], device="cuda").repeat_interleave(128).bfloat16()
    picks = slots[torch.rand(QUERIES, TOKENS, device="cuda").topk(TOP_K).indices].int()

    def output(first, second):
        cache = poisoned(dsa_plugin.new_kv_cache((PAGES + 1) * PAGE, device="cuda"))
        for node, rows in shares(first, second):
            node.write_kv(cache, *(tensor[rows].clone() for tensor in (slots, latent, rope)))
        return second.attend(q, cache, picks).float().flatten(1)

    moved, stayed = output(sender, receiver), output(sender, sender)
    assert ((moved - stayed).norm(dim=1) < 0.02 * stayed.norm(dim=1)).all()
