"""Requests in a rank's caches, the batches that SGLang would make of them, and the results they should give.

The expected results come from each request's own keys and values: no page table or SGLang metadata is involved.
"""

import functools
import pkgutil
from unittest import mock

import torch
from rank import CONTEXT, PAGE, REQUESTS, TOP_K, VERSION
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context

import dsa_plugin
from dsa_plugin.formats.fp8 import E4M3
from dsa_plugin.formats.index_cache import token_bytes
from dsa_plugin.formats.kv_cache import read_kv
from dsa_plugin.formats.mxfp4 import MAGNITUDES

SOFTMAX_SCALE = 0.06


def capture(backend, batch):
    backend.init_forward_metadata_out_graph(batch, in_capture=True)
    backend.init_forward_metadata_in_graph(batch)


def replay(backend, batch):
    """What a replay runs: the refresh on the host, then the recorded one."""
    backend.init_forward_metadata_out_graph(batch)
    backend.init_forward_metadata_in_graph(batch)


def _exact_keys(index_format):
    """The format holds these keys exactly, so the expected picks need no tolerance."""
    if index_format == "fp8":
        keys = (32 * torch.randn(REQUESTS, CONTEXT, 128)).to(E4M3).float()
        keys[..., 0] = 448
        return keys
    if index_format == "split8":
        codes = torch.randint(-127, 128, (REQUESTS, CONTEXT, 128))
        codes[..., 0] = 127
        return codes * 2.0 ** torch.randint(-8, -4, (REQUESTS, CONTEXT, 1))
    shape = REQUESTS, CONTEXT, 4, 32
    blocks = torch.tensor(MAGNITUDES)[torch.randint(8, shape)] * torch.randn(shape).sign()
    blocks[..., 0] = MAGNITUDES[-1]
    return (blocks * 2.0 ** torch.randint(-2, 2, (*shape[:-1], 1))).flatten(-2)


class Traffic:
    def __init__(self, rank):
        self.rank = rank
        pool = rank.token_to_kv_pool
        pages = 1 + torch.randperm(REQUESTS * CONTEXT // PAGE)
        self.slots = (pages[:, None] * PAGE + torch.arange(PAGE)).view(REQUESTS, CONTEXT)
        rank.req_to_token_pool.req_to_token[-REQUESTS:] = self.slots

        self.keys = _exact_keys(rank.index_format)
        index_cache = pool.get_index_k_with_scale_buffer(layer_id=0).view(-1, PAGE, 1, token_bytes(rank.index_format))
        dsa_plugin.write_index_keys(
            index_cache, self.slots.flatten(), self.keys.flatten(0, 1), index_format=rank.index_format
        )

        kv_cache = pool.get_key_buffer(0)
        kv_cache = kv_cache.view(torch.uint8) if pool.dsa_kv_cache_store_fp8 else kv_cache
        dsa_plugin.write_kv(kv_cache, self.slots.flatten(), torch.randn(REQUESTS * CONTEXT, 576))
        self.values = read_kv(kv_cache, self.slots)

    def step(self, mode, lengths, next_n=1, *, padded_rows=0, padded_requests=0):
        """`lengths` maps a request to the tokens that its last query sees. In prefill, `next_n` may be a list."""
        return Step(self, mode, lengths, next_n, padded_rows, padded_requests)


class Step:
    def __init__(self, traffic, mode, lengths, next_n, padded_rows, padded_requests):
        self.traffic, self.rank = traffic, traffic.rank
        counts = next_n if isinstance(next_n, list) else [next_n] * (len(lengths) + padded_requests)
        requests = zip(lengths.items(), counts, strict=False)
        self.rows = [(request, length - n + j + 1) for (request, length), n in requests for j in range(n)]
        self.batch = self._forward_batch(mode, lengths, counts, padded_requests)

        rows = sum(counts) + padded_rows
        checkpoint = self.rank.model_config.hf_config
        queries = torch.randn(rows, checkpoint.index_n_heads, 128)
        self.index_q = (16 * queries).to(torch.int8) if self.rank.index_format == "split8" else queries.to(E4M3)
        self.weights = torch.randn(rows, checkpoint.index_n_heads, 1)
        # Strided as the model leaves them: the absorbed part comes from a batched product over the heads.
        self.q_latent = torch.randn(checkpoint.num_attention_heads, rows, 512).bfloat16().transpose(0, 1)
        self.q_rope = torch.randn(rows, checkpoint.num_attention_heads, 192).bfloat16()[..., 128:]
        self.weights[len(self.rows) :] = self.q_latent[len(self.rows) :] = torch.nan

    def select(self, backend, metadata=None):
        metadata = metadata or backend.get_indexer_metadata(0, self.batch)
        indexer = self.rank.indexer
        select = indexer._get_topk_paged
        if self.batch.forward_mode.is_extend_without_speculative():
            dual_stream = [False] if VERSION == "0.5.23" else []
            select = functools.partial(indexer._get_topk_ragged, *dual_stream)
        with forward_context(ForwardContext(attn_backend=backend)):
            return select(self.batch, 0, self.index_q, self.weights, metadata)

    def select_in_graph(self, backend, *indexer_inputs):
        """As a prefill graph does: its tensors have padded rows, and it reads the picks in place."""
        graphs = pkgutil.resolve_name("sglang.srt.layers.attention.dsa.dsa_prefill_cuda_graph")
        inputs = [torch.cat([part, part[:3]]) for part in indexer_inputs]
        picks = torch.full((len(self.rows) + 3, TOP_K), -1, dtype=torch.int32)
        context = mock.Mock(forward_batch=self.batch, dsa_indexers=[self.rank.indexer])
        with (
            mock.patch.multiple(graphs, _is_cuda=True, get_tc_piecewise_forward_context=lambda: context),
            forward_context(ForwardContext(attn_backend=backend)),
        ):
            # SGLang registers this op for CUDA alone.
            as_cuda = torch.DispatchKeySet(torch.DispatchKey.CUDA)
            torch.ops.sglang.pcg_dsa_indexer_prefill_split.default.redispatch(as_cuda, 0, *inputs, picks)
        assert picks[-3:].eq(-1).all()
        return picks[:-3]

    def attend(self, backend, picks):
        layer = RadixAttention(self.q_latent.shape[1], 576, SOFTMAX_SCALE, num_kv_heads=1, layer_id=0, v_head_dim=512)
        return backend.forward(self.q_latent, None, None, layer, self.batch, q_rope=self.q_rope, topk_indices=picks)

    def expected_positions(self):
        picks = torch.full((len(self.rows), TOP_K), -1, dtype=torch.int32)
        for row, (request, length) in enumerate(self.rows):
            dots = self.index_q[row].double() @ self.traffic.keys[request, :length].double().T
            best = (self.weights[row] * dots.relu()).sum(0).topk(min(length, TOP_K)).indices
            picks[row, : len(best)] = best.sort().values
        return picks

    def expected_slots(self):
        positions = self.expected_positions()
        slots = self.traffic.slots[[request for request, _ in self.rows]].gather(1, positions.long().clamp(min=0))
        return torch.where(positions < 0, -1, slots).int()

    def expected_gathered_positions(self):
        """Positions in all the requests' tokens, laid end to end."""
        positions, lengths = self.expected_positions(), self.batch.seq_lens
        firsts = (lengths.cumsum(0) - lengths).repeat_interleave(self.batch.extend_seq_lens)
        return torch.where(positions < 0, -1, positions + firsts[:, None]).int()

    def expected_attention(self):
        q = torch.cat([self.q_latent, self.q_rope], dim=2).double()
        outputs = []
        for row, positions in enumerate(self.expected_positions()):
            tokens = self.traffic.values[self.rows[row][0], positions[positions >= 0]]
            outputs.append((q[row] @ tokens.T * SOFTMAX_SCALE).softmax(1) @ tokens[:, :512])
        return torch.stack(outputs).bfloat16()

    def check(self, backend):
        """Runs the three stages and compares the real rows."""
        picks = self.select(backend)
        real = len(self.rows)
        expected = self.expected_slots() if backend.use_fused_topk else self.expected_positions()
        assert torch.equal(picks[:real], expected)
        output = self.attend(backend, picks)
        torch.testing.assert_close(output[:real], self.expected_attention())
        return picks, output

    def _forward_batch(self, mode, lengths, counts, padded_requests):
        first_row = len(self.rank.req_to_token_pool.req_to_token) - REQUESTS
        # In verify, SGLang's lengths leave the draft tokens out. Graph padding is request 0, with a length of 1.
        uncounted = counts[0] if mode.is_target_verify() else 0
        seq_lens = torch.tensor([length - uncounted for length in lengths.values()] + [1] * padded_requests).long()
        requests = torch.tensor([first_row + request for request in lengths] + [0] * padded_requests).long()
        tokens = torch.zeros(sum(counts), dtype=torch.int64)
        batch = ForwardBatch(
            forward_mode=mode,
            batch_size=len(requests),
            input_ids=tokens,
            out_cache_loc=tokens,
            req_pool_indices=requests,
            seq_lens=seq_lens,
            seq_lens_cpu=seq_lens,
            seq_lens_sum=int(seq_lens.sum()),
        )
        if mode in (ForwardMode.EXTEND, ForwardMode.MIXED, ForwardMode.DRAFT_EXTEND_V2):
            batch.extend_seq_lens = torch.tensor(counts, dtype=torch.int32)
            batch.extend_seq_lens_cpu = batch.extend_seq_lens.tolist()
            batch.extend_prefix_lens = (seq_lens - batch.extend_seq_lens).int()
            batch.extend_prefix_lens_cpu = batch.extend_prefix_lens.tolist()
            batch.extend_num_tokens = len(tokens)
        return batch
