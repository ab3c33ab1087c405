import pytest
import torch
from inputs import indexer, ints

import dsa_plugin
from dsa_plugin.logits import cute_dsl
from dsa_plugin.logits.interface import LogitsProblem
from dsa_plugin.logits.schedule import choose_backend


def faults(call, *arguments, **options):
    with pytest.raises(ValueError, match="bad input") as caught:
        call(*arguments, **options)
    return [line.strip() for line in str(caught.value).splitlines()[1:]]


def test_logits_list_every_fault_with_what_was_expected():
    q, cache, weights, lengths, table = indexer([100, 100], "cpu", 2)
    arguments = q.float(), cache[:, :, 0], weights.T.contiguous().T, lengths[:1].long(), table, None, 2**21
    assert faults(dsa_plugin.fp8_paged_mqa_logits, *arguments) == [
        "q.dtype is torch.float32, expected torch.float8_e4m3fn",
        "kv_cache.shape is [5, 64, 132], expected [pages, page_size, 1, 132]",
        "weights.stride(0) is 1, expected 32",
        "weights.stride(1) is 4, expected 1",
        "context_lens.dtype is torch.int64, expected torch.int32",
        "context_lens.shape is [1], expected [2] or [2, 2]",
        "max_context_len is 2097152, expected 0 to 1048576",
    ]


def test_topk_lists_every_fault():
    logits, lengths = torch.zeros(2, 8)[:, ::2], ints([1, 2, 3], "cpu")
    assert faults(dsa_plugin.topk, logits, lengths, 4097, block_table=lengths.view(3, 1), offsets=lengths[:2]) == [
        "logits.stride(1) is 2, expected 1",
        "lengths.shape is [3], expected [2]",
        "block_table.shape is [3, 1], expected [2, pages]",
        "block_table and offsets are both given, expected at most one",
        "k is 4097, expected 1 to 4096",
    ]


def test_attention_lists_every_fault_and_leaves_out_alone():
    q, out = torch.zeros(2, 8, 580).bfloat16()[..., 4:], torch.ones(2, 8, 512)
    assert faults(dsa_plugin.sparse_mla, q, torch.zeros(9, 1, 528).byte(), torch.zeros(2, 0).int(), 1.0, out=out) == [
        "q.stride(1) is 580, expected a multiple of 8",
        "q is not aligned to 16 bytes",
        "out.dtype is torch.float32, expected torch.bfloat16",
        "kv_cache.shape is [9, 1, 528], expected [slots, 1, 656]",
        "indices.shape[1] is 0, expected 1 to 4096",
    ]
    assert (out == 1).all()


@pytest.mark.gpu
def test_tensors_on_different_devices():
    assert faults(dsa_plugin.topk, torch.zeros(1, 8, device="cuda"), ints([8], "cpu"), 4) == [
        "lengths.device is cpu, expected cuda:0"
    ]


@pytest.mark.parametrize("position", range(5))
@pytest.mark.parametrize("reshape", [lambda t: t[None, None], lambda t: t.flatten()[0]])
def test_any_wrong_rank_is_a_value_error(position, reshape):
    arguments = list(indexer([100, 100], "cpu", 2))
    arguments[position] = reshape(arguments[position])
    assert any(".shape is" in fault for fault in faults(dsa_plugin.select_tokens, *arguments, 16))


def test_a_table_past_the_longest_context():
    inputs = indexer([100], "cpu", capacity=2**20 + 64)
    assert faults(dsa_plugin.select_tokens, *inputs, 16) == [
        "the tokens in a row of block_table is 1048640, expected 0 to 1048576"
    ]


def test_a_schedule_for_another_call_is_refused():
    inputs = indexer([100, 100], "cpu", 2)
    schedule = dsa_plugin.paged_mqa_schedule(inputs.context_lens, 4, heads=32)
    assert faults(dsa_plugin.select_tokens, *inputs, 16, schedule=schedule) == [
        "schedule was built for next_n 4, but this call has 2"
    ]
    with pytest.raises(ValueError, match="built for backend torch, not deep_gemm"):
        dsa_plugin.fp8_paged_mqa_logits(*inputs, schedule, 100, backend="deep_gemm")
    with pytest.raises(ValueError, match=r"out was built for torch and Layout\(batch=2, next_n=4"):
        dsa_plugin.paged_mqa_schedule(inputs.context_lens, 2, heads=32, out=schedule)


def test_an_explicit_backend_says_why_not_and_who_can():
    inputs = indexer([100], "cpu")
    with pytest.raises(ValueError, match="cute_dsl needs a Hopper GPU, not cpu; torch can serve"):
        dsa_plugin.fp8_paged_mqa_logits(*inputs, None, 100, backend="cute_dsl")
    with pytest.raises(ValueError, match="'cutlass': expected one of auto, cute_dsl, deep_gemm, triton, torch"):
        dsa_plugin.fp8_paged_mqa_logits(*inputs, None, 100, backend="cutlass")


@pytest.mark.parametrize("capability", [(8, 0), (8, 9), (10, 0), (12, 0)])
def test_other_gpus_get_the_portable_kernels(monkeypatch, caplog, capability):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert choose_backend("auto", LogitsProblem(torch.device("cuda"), 32, 64)).NAME == "triton"
    assert not caplog.text


def test_an_older_gpu_gets_the_reference_and_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    assert choose_backend("auto", LogitsProblem(torch.device("cuda"), 32, 64)).NAME == "torch"
    assert "slow torch reference: cute_dsl needs a Hopper GPU, not compute capability 7.5" in caplog.text


def test_hopper_gets_our_kernel_where_it_takes_the_shape(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    assert choose_backend("auto", LogitsProblem(torch.device("cuda"), 16, 128)) is cute_dsl
    with pytest.raises(ValueError, match="deep_gemm takes heads 32, 64, not 16; cute_dsl can serve"):
        choose_backend("deep_gemm", LogitsProblem(torch.device("cuda"), 16, 64))
