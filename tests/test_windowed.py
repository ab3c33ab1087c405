"""`fp8_mqa_logits`."""

import pytest
import torch
from inputs import ints
from test_bad_input import faults
from test_chain import captured
from test_logits import TOLERANCE

import dsa_plugin


def flat(starts, ends, keys, heads, dim, device):
    q, k = (torch.randn(*shape, dim, device=device).to(torch.float8_e4m3fn) for shape in ((len(ends), heads), (keys,)))
    k_scale, weights = torch.rand(keys, device=device) + 0.5, torch.randn(len(ends), heads, device=device)
    return q, (k, k_scale), weights, ints(starts, device), ints(ends, device)


def random_windows(keys, heads, dim, device, rows=270):
    """Half of them are empty, and some reach outside the keys."""
    return flat(*torch.randint(-20, keys + 20, (2, rows)).tolist(), keys, heads, dim, device)


def check(inputs, backend):
    q, (k, k_scale), weights, starts, ends = inputs
    logits = dsa_plugin.fp8_mqa_logits(*inputs, backend=backend)
    assert (logits.shape, logits.dtype) == ((len(q), len(k)), torch.float32)
    for row, window in enumerate(map(slice, starts.clamp(min=0).tolist(), ends.clamp(min=0).tolist())):
        dots = q[row].double() @ k[window].double().T * k_scale[window]
        size = (weights[row].double().abs() @ dots.abs()).norm()
        assert (logits[row, window] - weights[row].double() @ dots.relu()).norm() <= TOLERANCE[torch.float32] * size
    return logits


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("heads", [4, 16, 24, 64])
def test_requests_end_to_end(target, heads, dim):
    """Groups of rows straddle requests, and requests straddle pages."""
    starts, ends = [], []
    for first, cached, new in [(0, 190, 11), (201, 0, 1), (202, 500, 17)]:
        starts += [first] * new
        ends += range(first + cached + 1, first + cached + new + 1)
    check(flat(starts, ends, ends[-1], heads, dim, target.device), target.backend)


@pytest.mark.parametrize("keys", [1, 64, 1000])
def test_any_windows(target, keys):
    check(random_windows(keys, 8, 128, target.device), target.backend)


@pytest.mark.parametrize(("rows", "keys"), [(0, 5), (3, 0)])
def test_nothing_to_score(target, rows, keys):
    check(flat([0] * rows, [0] * rows, keys, 8, 128, target.device), target.backend)


def test_views_and_torch_compile_give_the_same_bits(target):
    inputs = q, (k, k_scale), weights, starts, ends = flat([0] * 9, [70] * 9, 70, 32, 128, target.device)
    q, k, k_scale, weights, starts, ends = (
        torch.stack([part.float()] * 2, -1).to(part.dtype)[..., 0] for part in (q, k, k_scale, weights, starts, ends)
    )
    compiled = torch.compile(dsa_plugin.fp8_mqa_logits, fullgraph=True, backend="aot_eager")
    expected = check(inputs, target.backend)
    assert torch.equal(compiled(q, (k, k_scale), weights, starts, ends, backend=target.backend), expected)


def test_every_fault_is_listed():
    q, (k, k_scale), weights, starts, ends = flat([0], [1], 1, 65, 128, "cpu")
    assert faults(
        dsa_plugin.fp8_mqa_logits, q, (k.expand(2**20 + 1, -1)[:, :64], k_scale), weights, starts.long(), ends
    ) == [
        "k.shape is [1048577, 64], expected [1048577, 128]",
        "k_scale.shape is [1], expected [1048577]",
        "starts.dtype is torch.int64, expected torch.int32",
        "q.shape[1] is 65, expected 1 to 64",
        "k.shape[0] is 1048577, expected 0 to 1048576",
    ]


@pytest.mark.gpu
def test_a_graph_follows_the_windows():
    inputs = flat([0] * 100, [1] * 100, 5000, 32, 128, "cuda")
    graph, logits = captured(lambda: dsa_plugin.fp8_mqa_logits(*inputs))
    inputs[3].fill_(1000)
    inputs[4].fill_(4999)
    graph.replay()
    assert torch.equal(logits[:, 1000:4999], check(inputs, "cute_dsl")[:, 1000:4999])
