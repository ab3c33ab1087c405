"""The stand-ins' block-FP8 weights."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from mock_sglang import HELPERS, TESTS, extend_path
from safetensors.torch import load_file
from sglang_versions import VERSIONS, import_path

from e2e.stand_in import STAND_INS

_NARROW = {"hidden_size": 256, "q_lora_rank": 128, "intermediate_size": 256, "moe_intermediate_size": 128}


def narrow(name, fp8):
    return replace(STAND_INS[name], config=STAND_INS[name].config | _NARROW).with_weights(fp8=fp8)


@pytest.fixture(scope="module")
def fp8_folders(tmp_path_factory):
    return {name: narrow(name, fp8=True).write(tmp_path_factory.mktemp(name)) for name in STAND_INS}


@pytest.mark.parametrize("name", STAND_INS)
def test_fp8_weights_are_the_bf16_ones_rounded(name, fp8_folders, tmp_path):
    exact = load_file(narrow(name, fp8=False).write(tmp_path) / "model.safetensors")
    rounded = load_file(fp8_folders[name] / "model.safetensors")
    assert narrow(name, fp8=True).weight_bytes == sum(rounded[key].nbytes for key in exact)
    kept = set()
    for key, weight in exact.items():
        if (scales := rounded.pop(f"{key}_scale_inv", None)) is None:
            assert torch.equal(rounded[key], weight)
            kept |= {key.split(".")[-2]} if weight.ndim == 2 else set()
            continue
        assert (rounded[key].dtype, scales.dtype) == (torch.float8_e4m3fn, torch.float32)
        assert scales.shape == tuple(-(-size // 128) for size in weight.shape)
        assert (scales.frexp().mantissa == 0.5).all()
        spread = torch.kron(scales, torch.ones(128, 128))[: weight.shape[0], : weight.shape[1]]
        # Half a unit in the last place, of a normal e4m3 number or of a subnormal one.
        bound = torch.maximum(weight.float().abs() / 16, spread / 1024)
        assert ((rounded[key].float() * spread - weight).abs() <= bound).all()
        assert rounded[key].float().abs().max() >= 224
    assert rounded.keys() == exact.keys()
    assert kept == {"embed_tokens", "lm_head", "eh_proj", "gate", "weights_proj"}


def test_sglang_loads_the_fp8_weights(fp8_folders, monkeypatch):
    extend_path(monkeypatch, import_path(VERSIONS[0])[0], TESTS / "sglang_plugin/in_sglang", TESTS.parent)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("SGLANG_VERSION_UNDER_TEST", VERSIONS[0])
    command = [sys.executable, HELPERS / "load_as_sglang.py", *fp8_folders.values()]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("loaded") == 2 * len(fp8_folders)
