"""The adapter runs through SGLang's own launcher, down to a stand-in for the compiled kernel."""

import importlib
import itertools
import sys
from unittest import mock

import pytest
import torch
from cpu_kernels import forget_plans
from inputs import Indexer, indexer, relative_error

import dsa_plugin
from dsa_plugin import backends
from dsa_plugin.config import DSAConfig
from dsa_plugin.logits import deep_gemm
from dsa_plugin.logits.interface import LogitsProblem
from dsa_plugin.logits.schedule import BACKENDS, choose_backend
from dsa_plugin.plan import ModelShape, make_plan
from dsa_plugin.self_check.trials import TRIALS
from dsa_sglang import sm100_logits

CPU, SMS = torch.device("cpu"), 5


def kernel(pages, q, weights, logits, table, lengths, schedule, page_count, batch):
    """Each block walks from its entry in the schedule until it meets the next, and writes whole splits."""
    assert all(t.is_contiguous() and t.dtype == torch.int32 for t in (table, lengths, schedule))
    assert (schedule.shape, lengths.shape) == ((SMS + 1, 2), (batch,))
    next_n, cache = len(logits) // batch, pages.view(page_count, -1, 1, 132)
    q = q.permute(2, 0, 1).view(torch.float8_e4m3fn).unflatten(1, (next_n, -1))
    tiles = (lengths + 127) // 128
    assert tiles.max() * 128 <= table.shape[1] * cache.shape[1]
    inputs = Indexer(q, cache, weights.T.reshape(len(logits), -1), 128 * tiles[:, None].expand(-1, next_n), table)
    logits.fill_(torch.nan)
    for (request, split), end in itertools.pairwise(schedule.tolist()):
        while [request, split] != end:
            assert request < batch, "the kernel would never stop"
            assert 256 * (split + 1) <= logits.shape[1]
            for row in range(request * next_n, (request + 1) * next_n):
                scores = inputs.expected_logits(row)[256 * split :][:256]
                logits[row, 256 * split :][: len(scores)] = scores
            request, split = (request + 1, 0) if 2 * (split + 1) >= tiles[request] else (request, split + 1)


@pytest.fixture(autouse=True)
def compiled(monkeypatch):
    """Poses as an SM100 GPU, and gives the kernels that SGLang has compiled, by their keys."""
    module = importlib.import_module(sm100_logits._MODULE)
    runner, kernels = module.CuteDSLPagedMQALogitsRunner, {}
    monkeypatch.setattr(module, "HardwareInfo", lambda: mock.Mock(get_device_multiprocessor_count=lambda: SMS))
    monkeypatch.setattr(runner, "kernel_cache", kernels)
    monkeypatch.setattr(runner, "_compile", lambda *key: kernels.update({(*key[:-1], tuple(key[-1])): kernel}))
    monkeypatch.setattr(sm100_logits, "sm_count", lambda _: SMS)
    for caller in (backends, deep_gemm):
        monkeypatch.setattr(caller, "capability", lambda _: (10, 0))
    with mock.patch.dict(BACKENDS):
        sm100_logits.install()
        yield kernels
    forget_plans()


def check(inputs, schedule=None, **options):
    logits = inputs.logits(schedule, backend="cute_dsl", **options)
    for row, length in enumerate(inputs.row_lengths):
        assert relative_error(logits[row, None, :length], inputs.expected_logits(row)[None]) < 0.005
    return logits


def test_it_takes_the_hopper_kernels_place_but_serves_only_when_named():
    problem = LogitsProblem(CPU, 64, 64)
    assert next(iter(BACKENDS.values())) is choose_backend("cute_dsl", problem) is sm100_logits
    assert sm100_logits.refusal(problem) is backends.NOT_RUN
    assert choose_backend("auto", problem) is not sm100_logits


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"heads": 128}, "heads 16, 32, 64, not 128"),
        ({"page_size": 16}, "page size 32, 64, 128, not 16"),
        ({"dim": 64}, "dimension 128, not 64"),
        ({"index_format": "mxfp4"}, "index format fp8, not mxfp4"),
    ],
)
def test_its_limits(change, reason):
    with pytest.raises(ValueError, match=f"cute_dsl takes {reason}"):
        choose_backend("cute_dsl", LogitsProblem(CPU, 64, 64)._replace(**change))


def test_it_needs_its_gpu_and_sglangs_kernel(monkeypatch):
    monkeypatch.setitem(sys.modules, sm100_logits._MODULE, None)
    assert sm100_logits.refusal(LogitsProblem(CPU, 64, 64)).endswith("install sglang 0.5.23 or 1.0.x")
    monkeypatch.setattr(backends, "capability", lambda _: (12, 0))
    assert sm100_logits.refusal(LogitsProblem(CPU, 64, 64)).endswith("10.x, not compute capability 12.0")


@pytest.mark.parametrize(
    ("lengths", "next_n", "page_size", "dtype"),
    [
        ([1], 1, 32, torch.float32),
        ([0, 256, -5, 257, 1290, 0], 4, 64, torch.bfloat16),
        ([700, 3], 6, 128, torch.float16),
        ([[600, 0, 70], [-1, -1, 0], [5, 300, -2]], 3, 64, torch.float32),
    ],
)
def test_logits_with_empty_rows_and_wild_table_entries(lengths, next_n, page_size, dtype):
    assert check(indexer(lengths, CPU, next_n, 16, page_size), output_dtype=dtype).dtype == dtype


def test_a_schedule_is_even_and_refreshed_in_place():
    first, second = indexer([2560, 1, 1], CPU, 8, 16), indexer([0, 300, 900], CPU, 8, 16)
    schedule = dsa_plugin.paged_mqa_schedule(first.context_lens, 8, heads=16, backend="cute_dsl")
    assert schedule.layout.expansion == (2, 4)
    assert schedule.buffer.view(-1, 2).tolist() == [[0, 0], [0, 4], [0, 9], [1, 4], [1, 9], [6, 0]]
    dsa_plugin.paged_mqa_schedule(second.context_lens, 8, heads=16, out=schedule)
    check(second, schedule)


def test_batch_and_width_compile_nothing_new(compiled):
    check(indexer([70], CPU, 3))
    check(indexer([70, 5, 9], CPU, 3, capacity=1 << 16))
    assert len(compiled) == 1


def test_the_self_check_passes():
    config = DSAConfig(logits_backend="cute_dsl", topk_backend="torch", attention_backend="torch")
    plan = make_plan(config, ModelShape(32, 8, next_ns=(6,)), CPU)
    assert plan.kernels() == []
    assert TRIALS["logits"](plan, CPU, torch.Generator().manual_seed(0)) is None
