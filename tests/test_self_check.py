"""The start-up check, on the simulator: right kernels pass, and broken ones are caught and passed over."""

import re

import pytest
import torch
from simulator import simulated_hopper  # noqa: F401
from typer.testing import CliRunner

from dsa_plugin import DSAConfig
from dsa_plugin.cli import app
from dsa_plugin.plan import ModelShape, make_plan
from dsa_plugin.self_check import checked_plan, fault_of
from dsa_plugin.topk import cute_dsl, reference
from dsa_plugin.triton_common import launch

SHAPE = ModelShape(index_heads=32, heads=8, top_k=256)
CPU = torch.device("cpu")


@pytest.fixture
def hopper(simulated_hopper):  # noqa: F811
    return simulated_hopper


@pytest.fixture
def broken_topk(hopper, monkeypatch):
    """Its first pick in each row is the second one again."""

    def run(*arguments):
        reference.run(*arguments)
        arguments[7][:, 0] = arguments[7][:, 1]

    monkeypatch.setattr(cute_dsl, "run", run)


@pytest.mark.parametrize("index_format", ["fp8", "mxfp4", "split8"])
def test_right_kernels_pass_and_leave_the_seed_alone(hopper, index_format):
    seed = torch.get_rng_state()
    plan, faults = checked_plan(DSAConfig(index_format=index_format), SHAPE, CPU)
    assert (set(plan.backends.values()), faults) == ({"cute_dsl"}, {})
    assert torch.equal(torch.get_rng_state(), seed)


def test_the_engines_default_dtype_changes_nothing(hopper):
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert checked_plan(DSAConfig(), SHAPE, CPU)[1] == {}
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    ("stage", "index_format", "pattern", "replacement", "message"),
    [
        ("logits", "fp8", r"abs\.f32", "mov.b32", "logits are wrong"),
        (
            "logits",
            "mxfp4",
            r"vote\.sync\.ballot\.b32\s+(\S+),.*;(?![\s\S]*wgmma)",
            r"mov.b32 \1, 0;",
            "logits are wrong",
        ),
        ("logits", "fp8", r"abs\.f32", "tanh.approx.f32", "raised KernelFault"),
        ("attention", "fp8", r"ex2\.approx\.ftz\.f32", "abs.f32", "output for 3 rows is off"),
        ("top-k", "split8", r"ld\.global\.s8 (\S+), \S+;", r"mov.b32 \1, 0;", "two passes miss"),
    ],
    ids=["no ReLU", "wide keys not scored again", "does not launch", "no softmax", "no margin"],
)
def test_a_broken_kernel_is_caught(hopper, stage, index_format, pattern, replacement, message):
    hopper.edit_ptx = lambda ptx: re.sub(pattern, replacement, ptx)
    assert message in fault_of(stage, make_plan(DSAConfig(index_format=index_format), SHAPE, CPU), CPU)


def test_auto_moves_on_and_says_so(broken_topk, caplog):
    plan, faults = checked_plan(DSAConfig(), SHAPE, CPU, ["top-k"])
    assert plan.backends == {"logits": "cute_dsl", "top-k": "torch", "attention": "cute_dsl"}
    assert f"top-k backend cute_dsl {faults['top-k']['cute_dsl']}" in caplog.text


def test_a_named_backend_that_fails_is_an_error(broken_topk):
    with pytest.raises(ValueError, match=r"top-k backend cute_dsl failed its self-check \(its positions are not"):
        checked_plan(DSAConfig(topk_backend="cute_dsl"), SHAPE, CPU, ["top-k"])


def test_another_ranks_fault_moves_this_one_on(hopper):
    other_rank = iter([{"top-k": {"cute_dsl": "failed"}}, {}])
    plan, faults = checked_plan(DSAConfig(), SHAPE, CPU, ["top-k"], lambda mine: [mine, next(other_rank)])
    assert (plan.topk_backend, faults) == ("torch", {"top-k": {"cute_dsl": "failed on rank 1"}})


def doctor(**variables):
    return CliRunner().invoke(app, ["doctor", "--index-heads", "32", "--heads", "8", "--next-n", "1"], env=variables)


def test_doctor_explains_each_choice(target, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: target.device == "cuda")
    result = doctor(**{f"DSA_PLUGIN_{stage}_BACKEND": target.backend for stage in ("LOGITS", "TOPK", "ATTENTION")})
    assert result.exit_code == 0
    assert f"top-k: {target.backend}, " in result.output
    assert f"torch {torch.__version__}" in result.output
    assert ("  cute_dsl needs a Hopper GPU, not cpu" in result.output) == (target.device == "cpu")


def test_doctor_fails_on_a_fault(broken_topk, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = doctor()
    assert result.exit_code == 1
    assert "logits: cute_dsl, which passed its self-check" in result.output
    assert "  cute_dsl failed its self-check" in result.output


def test_doctor_fails_on_a_bad_setting():
    result = doctor(DSA_PLUGIN_INDEX_FORMAT="int4")
    assert result.exit_code == 1
    assert "index_format is 'int4', expected one of fp8, mxfp4" in result.output


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("index_format", "kv_format"), [("fp8", "fp8"), ("fp8", "bf16"), ("mxfp4", "fp8"), ("split8", "fp8")]
)
@pytest.mark.parametrize(("index_heads", "heads"), [(32, 8), (64, 16), (64, 128)])
def test_the_served_models_pass_on_a_gpu(index_format, kv_format, index_heads, heads):
    shape = ModelShape(index_heads, heads, kv_format=kv_format, next_ns=(4, 6), prefill=True)
    plan, faults = checked_plan(DSAConfig(index_format=index_format), shape, "cuda")
    assert (set(plan.backends.values()), faults) == ({"cute_dsl"}, {})


@pytest.mark.gpu(portable=True)
@pytest.mark.parametrize(("index_format", "kv_format"), [("fp8", "fp8"), ("mxfp4", "bf16"), ("split8", "fp8")])
def test_the_portable_kernels_pass_as_an_a100_would_run_them(monkeypatch, index_format, kv_format):
    """It has no e4m3 instructions and no dependent launch."""
    monkeypatch.setattr(launch, "gpu_of", lambda _device: launch.Gpu((8, 0), 108))
    backends = {f"{stage}_backend": "triton" for stage in ("logits", "topk", "attention")}
    shape = ModelShape(64, 16, kv_format=kv_format, next_ns=(3,))
    assert checked_plan(DSAConfig(index_format=index_format, **backends), shape, "cuda")[1] == {}
