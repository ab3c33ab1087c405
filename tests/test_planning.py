"""Config, plans, and the rules that split work."""

import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dsa_plugin import DSAConfig
from dsa_plugin.attention import cute_dsl as attention
from dsa_plugin.attention.partition import Launch, partition
from dsa_plugin.lengths import row_lengths
from dsa_plugin.logits.expansion import plan_expansion
from dsa_plugin.plan import ModelShape, make_plan
from dsa_plugin.topk.cute_dsl import cluster_size


@pytest.mark.parametrize(
    "config",
    [DSAConfig(), DSAConfig(enabled=False, topk_backend="torch", max_native_next_n=2, use_pdl=False)],
)
def test_config_survives_the_environment(config):
    assert DSAConfig.from_env({"DSA_PLUGIN_USE_PDL": "1", "PATH": "/bin"} | config.to_env()) == config


@pytest.mark.parametrize(("alias", "backend"), [(True, "cute_dsl"), (False, "deep_gemm")])
def test_the_alias_sets_the_logits_backend(alias, backend):
    config = DSAConfig(use_cute_dsl_indexer_logits=alias)
    assert config.logits_backend == backend
    with pytest.raises(ValueError, match="conflicts with logits_backend=torch"):
        dataclasses.replace(config, logits_backend="torch")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("LOGITS_BACKEND", "cutedsl", "expected one of auto, cute_dsl, deep_gemm, triton, torch"),
        ("USE_PDL", "maybe", "use_pdl is 'maybe', expected true or false"),
        ("MAX_NATIVE_NEXT_N", "0", "expected a positive integer"),
        ("MAX_NATIVE_NEXT_N", "two", "expected a positive integer"),
        ("LOGIT_BACKEND", "torch", "unknown variable DSA_PLUGIN_LOGIT_BACKEND: .*DSA_PLUGIN_LOGITS_BACKEND"),
    ],
)
def test_a_bad_variable_names_the_choices(name, text, message):
    with pytest.raises(ValueError, match=message):
        DSAConfig.from_env({f"DSA_PLUGIN_{name}": text})


def test_a_plan_lists_only_its_models_kernels(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    plan = make_plan(DSAConfig(max_native_next_n=4, topk_backend="torch"), ModelShape(32, 8, next_ns=(6,)), "cuda")
    parameters = {module: [] for module in ("logits", "topk", "attention")}
    for kernel in plan.kernels():
        parameters[kernel.module.split(".")[0]].append(kernel.parameters)
    assert parameters["logits"] == [(32, next_n, 64, "float32", "fp8", "fp8", "paged") for next_n in (1, 3)]
    assert not parameters["topk"]
    assert {variant[:2] for variant in parameters["attention"] if len(variant) > 1} == {("fp8", 8)}


@pytest.mark.parametrize(("kv_format", "heads", "block_heads"), [("bf16", 16, 16), ("bf16", 32, 64), ("fp8", 32, 32)])
def test_a_prefill_on_16_bit_tokens_is_padded_to_wide_blocks(kv_format, heads, block_heads):
    assert partition(kv_format, 132 * 16, heads, 2048, 132) == (Launch(132 * 16, block_heads, 1),)


@pytest.mark.parametrize("next_n", range(1, 9))
@pytest.mark.parametrize("limit", range(1, 9))
def test_expansion_keeps_every_row_and_reads_keys_least(next_n, limit):
    split = plan_expansion(next_n, limit)
    assert split.factor * split.native == next_n
    assert split.native <= limit
    assert not any(next_n % factor == 0 and next_n // factor <= limit for factor in range(1, split.factor))
    lengths = torch.tensor([100, 2050], dtype=torch.int32)
    assert torch.equal(
        row_lengths(split.lengths(lengths), split.native).flatten(), row_lengths(lengths, next_n).flatten()
    )
    assert split.table(torch.tensor([[5], [6]])).flatten().tolist() == [5] * split.factor + [6] * split.factor


@given(
    kv_format=st.sampled_from(["fp8", "bf16"]),
    rows=st.integers(1, 5000),
    heads=st.integers(1, 128),
    k=st.integers(1, 4096),
    sms=st.sampled_from([16, 78, 114, 132]),
)
def test_launches_cover_the_rows_with_kernels_loaded_at_start_up(kv_format, rows, heads, k, sms):
    launches = attention.partition(kv_format, rows, heads, k, sms)
    assert sum(launch.rows for launch in launches) == rows
    loaded = [kernel.parameters for kernel in attention.kernels(kv_format, heads)]
    for launch in launches:
        assert 1 <= launch.splits <= min(32, -(-k // 64))
        assert (kv_format, launch.block_heads, launch.splits > 1, launch.paired) in loaded


@given(rows=st.integers(1, 5000), sms=st.sampled_from([16, 78, 114, 132]))
def test_clusters_fit_one_wave(rows, sms):
    size = cluster_size(rows, sms)
    assert size == 1 or (size <= 8 and rows * size <= sms)


def test_a_plan_does_not_warn_of_a_reference_that_may_never_run(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 6))
    assert make_plan(DSAConfig(), ModelShape(32, 8, in_engine=True), "cuda").topk_backend == "torch"
    assert not caplog.text
