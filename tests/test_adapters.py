"""On a CPU the adapters run against stand-ins, which assert what their libraries' sources require."""

import importlib.metadata
import subprocess
import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest
import torch
from cpu_kernels import forget_plans
from inputs import SCALE, Indexer, expected_attention, expected_picks, indexer, ints, kv_cache, relative_error

import dsa_plugin
from dsa_plugin import backends
from dsa_plugin.attention import flashinfer as flashinfer_attention
from dsa_plugin.attention.interface import AttentionProblem
from dsa_plugin.backends import NOT_RUN, Caveat
from dsa_plugin.config import DSAConfig
from dsa_plugin.logits import deep_gemm
from dsa_plugin.logits.interface import LogitsProblem
from dsa_plugin.plan import ModelShape, make_plan
from dsa_plugin.self_check.trials import TRIALS
from dsa_plugin.topk import flashinfer as flashinfer_topk
from dsa_plugin.topk.interface import TopkProblem

CPU, SMS = torch.device("cpu"), 5
FP4 = {"index_format": "mxfp4", "query_format": "mxfp4"}
MLA_MODULE = "flashinfer.mla._sparse_mla_sm90"


def get_paged_mqa_logits_metadata(lengths, page_size, sms):
    assert (lengths.dim(), lengths.is_contiguous(), page_size) == (2, True, 64)
    return lengths[:, -1].sum().int().expand(sms + 1, 2)


def fp8_fp4_paged_mqa_logits(q, cache, weights, lengths, table, schedule, width, *, clean_logits, logits_dtype):
    codes, scales = q
    assert codes.dtype == (torch.float8_e4m3fn if scales is None else torch.int8)
    assert (clean_logits, logits_dtype in (torch.float32, torch.bfloat16)) == (False, True)
    assert torch.equal(schedule, get_paged_mqa_logits_metadata(lengths, 64, SMS))
    assert (lengths.shape, lengths.min() > 0) == (codes.shape[:2], True)
    assert 0 <= table.min() <= table.max() < len(cache)
    q = codes if scales is None else (codes.view(torch.uint8), scales)
    inputs = Indexer(q, cache, weights, lengths[:, -1:].expand_as(lengths), table)
    padded = torch.full((len(weights), width + 256), torch.nan, dtype=logits_dtype)
    for row, length in enumerate(inputs.row_lengths):
        padded[row, :length] = inputs.expected_logits(row)
    return padded[:, :width]


def fp8_paged_mqa_logits(q, *operands, clean_logits):
    return fp8_fp4_paged_mqa_logits((q, None), *operands, clean_logits=clean_logits, logits_dtype=torch.float32)


def top_k_page_table_transform(
    scores, table, lengths, k, *, row_to_batch, row_starts, page_table_row_starts, page_size, out, **mode
):
    filters = mode["tie_break"] or mode["dsa_graph_safe"]
    assert mode["deterministic"]
    assert not filters or (k <= 2048 and backends.capability(CPU) in [(8, 0), (9, 0), (10, 0)])
    assert scores.stride(0) >= scores.shape[1] > 0
    assert all(t is None or (t.is_contiguous(), t.dtype) == (True, torch.int32) for t in (lengths, row_starts, out))
    assert row_to_batch is not None or len(table) == len(scores)
    out = lengths.new_empty(len(scores), k) if out is None else out
    for row, length in enumerate(lengths.tolist()):
        start, first_page = (0, 0) if row_starts is None else (row_starts[row], page_table_row_starts[row])
        assert 0 <= start <= start + length <= scores.shape[1]
        window = scores[row, start : start + length]
        picks = expected_picks(window, k) if mode["tie_break"] == 1 else window.topk(min(k, length)).indices
        picks, pages = picks[: min(k, length)], table[row if row_to_batch is None else row_to_batch[row], first_page:]
        out[row] = -1
        out[row, : len(picks)] = pages[picks // page_size] * page_size + picks % page_size
    return out


def sparse_mla_decode_sm90(q, cache, indices, lengths, workspace, *, sm_scale, out, backend):
    assert all(tensor.is_contiguous() for tensor in (q, cache, indices, lengths, workspace, out))
    assert (q.shape[1:], cache.shape[1:], indices.shape[1:]) == ((1, 8, 576), (64, 656), (1, 2048))
    assert 1 <= len(q) == len(indices) == len(lengths) == len(out) <= min(64, len(workspace))
    assert (backend, workspace.dtype, indices.dtype) == ("specialized", torch.uint8, torch.int32)
    assert -1 <= indices.min() <= indices.max() < len(cache) * 64
    out[:, 0] = expected_attention(q[:, 0], cache.view(-1, 1, 656), indices[:, 0], sm_scale)


STAND_INS = {
    "deep_gemm": {
        call.__name__: call for call in (get_paged_mqa_logits_metadata, fp8_paged_mqa_logits, fp8_fp4_paged_mqa_logits)
    },
    "flashinfer": {},
    "flashinfer.topk": {
        "top_k_page_table_transform": top_k_page_table_transform,
        "TopKTieBreak": SimpleNamespace(NONE=0, SMALL=1),
    },
    MLA_MODULE: {
        "sparse_mla_decode_sm90": sparse_mla_decode_sm90,
        "get_sparse_mla_sm90_workspace_size_bytes": lambda rows, _: rows if rows <= 64 else pytest.fail("too many"),
    },
}


@pytest.fixture
def pose_as(monkeypatch):
    """Makes the CPU pass for a GPU of some capability, with the stand-ins installed."""

    def pose(capability, version="1.0"):
        for module in (backends, deep_gemm, flashinfer_topk):
            monkeypatch.setattr(module, "capability", lambda _: capability)
        monkeypatch.setattr(deep_gemm, "sm_count", lambda _: SMS)
        monkeypatch.setattr(importlib.metadata, "version", lambda _: version)
        for name, members in STAND_INS.items():
            monkeypatch.setitem(sys.modules, name, SimpleNamespace(__spec__=ModuleSpec(name, None), **members))

    yield pose
    forget_plans()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def on_hopper(request, pose_as):
    """Gives the device on which a library's module runs: as its stand-in, or for real."""

    def device(module):
        if request.param == "cpu":
            pose_as((9, 0))
        pytest.importorskip(module)
        return request.param

    return device


def logits_problem(heads=64, page_size=64, **options):
    return deep_gemm, LogitsProblem(CPU, heads, page_size, **options)


def topk_problem(page_size=64, k=2048):
    return flashinfer_topk, TopkProblem(CPU, page_size, k)


def attention_problem(kv_format="fp8", heads=8, k=2048):
    return flashinfer_attention, AttentionProblem(CPU, kv_format, heads, k)


@pytest.mark.parametrize(
    ("capability", "case", "reason"),
    [
        ((8, 9), logits_problem(), "needs a Hopper or Blackwell GPU, not compute capability 8.9"),
        ((9, 0), logits_problem(**FP4), "takes index format fp8, not mxfp4"),
        ((9, 0), logits_problem(page_size=32), "takes page size 64, not 32"),
        ((10, 0), logits_problem(heads=4), "takes heads 8, 16, 32, 64, not 4"),
        ((10, 0), logits_problem(index_format="mxfp4"), "takes query format mxfp4, not fp8"),
        ((12, 0), logits_problem(dim=64, **FP4), "takes dimension 128, not 64"),
        ((7, 5), topk_problem(), "needs a GPU of compute capability 8.0 or later, not compute capability 7.5"),
        ((9, 0), topk_problem(page_size=48), "takes pages of a power of two, not 48"),
        ((12, 0), attention_problem(), "needs a Hopper GPU, not compute capability 12.0"),
        ((9, 0), attention_problem("bf16"), "takes KV format fp8, not bf16"),
        ((9, 0), attention_problem(heads=12), "takes a multiple of 8 heads, not 12"),
        ((9, 0), attention_problem(k=2049), "takes at most 2048 indices a row, not 2049"),
    ],
)
def test_a_limit_holds_even_for_a_named_adapter(pose_as, capability, case, reason):
    pose_as(capability)
    adapter, problem = case
    assert (adapter.refusal(problem), type(adapter.refusal(problem))) == (reason, str)


@pytest.mark.parametrize(
    ("capability", "case", "caveat"),
    [
        ((10, 3), logits_problem(8, 128, dim=64, **FP4), NOT_RUN),
        ((12, 0), logits_problem(), NOT_RUN),
        ((8, 0), topk_problem(), "NaN first, and ranks -0 below +0"),
        ((8, 9), topk_problem(), "can hang on a shared GPU"),
        ((9, 0), topk_problem(k=2049), "can hang on a shared GPU"),
        ((9, 0), attention_problem(heads=16, k=100), "below 2^-14"),
    ],
)
def test_an_adapter_with_a_caveat_serves_only_when_named(pose_as, capability, case, caveat):
    pose_as(capability)
    adapter, problem = case
    candidates = [adapter, SimpleNamespace(NAME="last", refusal=lambda _: None)]
    assert adapter.refusal(problem).endswith(caveat)
    assert backends.choose("stage", candidates, "auto", problem).NAME == "last"
    assert backends.choose("stage", candidates, adapter.NAME, problem) is adapter


@pytest.mark.parametrize(
    ("case", "old", "oldest", "package"),
    [
        (logits_problem(), "0.1.4.post1", "0.1.5", "sgl-deep-gemm"),
        (logits_problem(page_size=128), "0.1.5.post1", "0.3.0", "sgl-deep-gemm"),
        (topk_problem(), "0.6.18", "0.7.7", "flashinfer-python"),
        (attention_problem(), "0.7.7", "0.7.8", "flashinfer-python"),
    ],
)
def test_a_missing_or_old_package_is_named(pose_as, monkeypatch, case, old, oldest, package):
    adapter, problem = case
    capability = (10, 0) if adapter is deep_gemm else (9, 0)
    pose_as(capability, f"{oldest}.post1")
    assert isinstance(adapter.refusal(problem), Caveat)
    pose_as(capability, old)
    assert adapter.refusal(problem) == f"needs the {package} package, {oldest} or later, not {old}"
    monkeypatch.setitem(sys.modules, adapter.NAME, None)
    assert adapter.refusal(problem) == f"needs the {package} package, {oldest} or later"


def test_neither_importing_nor_choosing_imports_a_peer(tmp_path):
    for package in ("deep_gemm", "flashinfer"):
        (tmp_path / f"{package}.py").write_text("raise SystemExit('imported')")
    script = """
import sys, torch
sys.path.insert(0, sys.argv[1])
from dsa_plugin import config, plan
torch.cuda.get_device_capability = lambda _: (9, 0)
named = config.DSAConfig(logits_backend="deep_gemm", topk_backend="flashinfer", attention_backend="flashinfer")
print(*plan.make_plan(named, plan.ModelShape(32, 8), "cuda").backends.values())
"""
    result = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert result.stdout == "deep_gemm flashinfer flashinfer\n", result.stderr


@pytest.mark.parametrize(
    ("stage", "setting", "module"),
    [("logits", "logits", "deep_gemm"), ("top-k", "topk", "flashinfer.topk"), ("attention", "attention", MLA_MODULE)],
)
def test_the_self_check_passes(on_hopper, stage, setting, module):
    device = torch.device(on_hopper(module))
    named = dict.fromkeys(["logits_backend", "topk_backend", "attention_backend"], "torch")
    config = DSAConfig(**named | {f"{setting}_backend": module.split(".")[0]})
    plan = make_plan(config, ModelShape(32, 16, next_ns=(4,)), device)
    assert TRIALS[stage](plan, device, torch.Generator().manual_seed(0)) is None


def check_deep_gemm(inputs, dtype):
    logits = inputs.logits(backend="deep_gemm", output_dtype=dtype)
    assert logits.dtype == dtype
    for row, length in enumerate(inputs.row_lengths):
        assert relative_error(logits[row, None, :length], inputs.expected_logits(row)[None]) < 0.005


def own_lengths(next_n):
    return [[300] + [70] * (next_n - 1), [0] * next_n, [-3] * (next_n - 1) + [129]]


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("next_n", [3, 4])
def test_deep_gemm_on_hopper(on_hopper, dim, next_n):
    check_deep_gemm(indexer(own_lengths(next_n), on_hopper("deep_gemm"), next_n, dim=dim), torch.bfloat16)


@pytest.mark.parametrize(
    ("capability", "next_n", "native", "dtype", "options"),
    [
        ((10, 0), 5, 5, torch.float16, {"heads": 8, "page_size": 32}),
        ((10, 0), 12, 6, torch.bfloat16, {"page_size": 128, "dim": 64, **FP4}),
        ((12, 0), 4, 2, torch.float32, FP4),
    ],
)
def test_deep_gemm_on_blackwell(pose_as, capability, next_n, native, dtype, options):
    pose_as(capability)
    inputs = indexer(own_lengths(next_n), CPU, next_n, **options)
    schedule = dsa_plugin.paged_mqa_schedule(
        inputs.context_lens, next_n, backend="deep_gemm", **{"heads": 32} | options
    )
    assert schedule.layout.native_next_n == native
    check_deep_gemm(inputs, dtype)


@pytest.mark.parametrize("meaning", ["positions", "offsets", "block_table"])
@pytest.mark.parametrize("k", [100, 2048, 2049])
def test_topk_windows_on_strided_tensors(on_hopper, meaning, k):
    device = on_hopper("flashinfer.topk")
    windows = [(0, 5000), (3, 4000), (-2, 99), (4000, 9000), (6000, 5), (7, 0), (0, -1), (1, 2**31 - 1)]
    starts, lengths = ints(windows, device).T
    logits = torch.randn(len(windows), 5003, device=device)[:, 1:5001]
    # Only the kernel for a k of up to 2048 breaks ties, and orders its picks, by position.
    logits.copy_(logits.round() + 10 if k <= 2048 else logits)
    options = {
        "positions": {},
        "offsets": {"offsets": ints(range(0, 1600, 100), device)[::2]},
        "block_table": {"block_table": torch.randperm(8 * 80, device=device).int().view(8, 80)[:, :70]},
    }[meaning]
    out = ints([7], device).repeat(len(windows), k + 1)[:, :k]
    dsa_plugin.topk(logits, lengths, k, starts=starts, out=out, backend="flashinfer", **options)
    expected = dsa_plugin.topk(logits, lengths, k, starts=starts, backend="torch", **options)
    assert torch.equal(out < 0, expected < 0)
    assert torch.equal(out, expected) if k <= 2048 else torch.equal(out.sort().values, expected.sort().values)


@pytest.mark.parametrize("width", [0, 50])
def test_topk_of_rows_that_share_their_scores(on_hopper, width):
    logits = torch.randn(width, device=on_hopper("flashinfer.topk")).expand(2, -1)
    picks = dsa_plugin.topk(logits, ints([50, 3], logits.device), 8, backend="flashinfer")
    assert torch.equal(picks, torch.stack([expected_picks(logits[0, :length], 8) for length in (50, 3)]))


@pytest.mark.parametrize("lengths", [[700, 2, 0], own_lengths(3)])
@pytest.mark.parametrize("returns", ["slots", "positions"])
def test_topk_of_draft_tokens(on_hopper, lengths, returns):
    inputs = indexer(lengths, on_hopper("flashinfer.topk"), 3)
    picks, expected = (
        dsa_plugin.select_tokens(*inputs, 100, returns=returns, backend="torch", topk_backend=backend)
        for backend in ("flashinfer", "torch")
    )
    assert torch.equal(picks, expected)


@pytest.mark.parametrize("capability", [(8, 6), (12, 0)])
def test_topk_where_shared_memory_is_short(pose_as, capability):
    pose_as(capability)
    logits = torch.randn(1, 500)
    picks = dsa_plugin.topk(logits, ints([500], CPU), 64, backend="flashinfer")
    assert torch.equal(picks[0].sort().values, expected_picks(logits[0], 64))


@pytest.mark.parametrize(
    ("rows", "heads", "k", "slots"),
    [(3, 8, 2048, slice(256)), (23, 24, 50, slice(256)), (3, 16, 50, slice(200)), (3, 8, 50, slice(0, 256, 2))],
    ids=["native", "69 groups of heads", "part of a page", "strided cache"],
)
def test_attention_on_strided_tensors_with_absent_picks(on_hopper, rows, heads, k, slots):
    device = on_hopper(MLA_MODULE)
    cache = kv_cache(256, "fp8", device)[slots]
    cache[[0, -1]] = 255
    indices = torch.randint(1, len(cache) - 1, (rows, k + 1), device=device).int()[:, :k]
    indices[0, :4] = ints([-1, -7, len(cache), 2**31 - 1], device)
    indices[1] = -1
    q, out = torch.randn(2, heads, rows, 576, device=device).bfloat16().transpose(1, 2)
    dsa_plugin.sparse_mla(q.split([512, 64], 2), cache, indices, SCALE, out=out[..., :512], backend="flashinfer")
    expected = expected_attention(q, cache, indices.masked_fill(indices >= len(cache), -1))
    assert relative_error(out[..., :512], expected) < 0.005


@pytest.mark.gpu
def test_flashinfer_replays_in_a_graph_with_new_lengths():
    pytest.importorskip("flashinfer.topk")
    pytest.importorskip(MLA_MODULE)
    logits, lengths = torch.randn(70, 8192, device="cuda"), ints([100] * 70, "cuda")
    q, cache = torch.randn(70, 8, 576, device="cuda").bfloat16(), kv_cache(8192, "fp8", "cuda")

    def step():
        picks = dsa_plugin.topk(logits, lengths, 2048, backend="flashinfer")
        return picks, dsa_plugin.sparse_mla(q, cache, picks, SCALE, backend="flashinfer")

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        picks, out = step()
    lengths.random_(-1, 8193)
    graph.replay()
    assert torch.equal(picks, dsa_plugin.topk(logits, lengths, 2048, backend="torch"))
    assert relative_error(out, expected_attention(q, cache, picks)) < 0.005
    assert torch.equal(out, step()[1])
