"""The prologue's ops. `sglang_plugin/test_stock_bytes.py` compares the Triton kernels with SGLang's."""

import re

import pytest
import torch
from prologue_inputs import POSITIONS, index_inputs, kv_inputs, poisoned, same_bytes
from triton_tools import (
    INTERPRETED,
    compile_instead_of_launching,
    interpret_like_a_gpu,
    pose_as,  # noqa: F401
    run_interpreted,
    spilled_bytes,
)

import dsa_plugin
from dsa_plugin.formats.index_cache import index_planes, read_index_pages
from dsa_plugin.formats.kv_cache import read_kv
from dsa_plugin.prologue import triton_backend
from dsa_plugin.prologue.interface import WRITTEN_FORMATS
from dsa_plugin.prologue.op import store_index_keys

TARGETS = [("torch", "cpu"), pytest.param(("triton", "cuda"), marks=pytest.mark.gpu)]
each_pairing = pytest.mark.parametrize("interleaved", [False, True], ids=["neox", "interleaved"])
each_format = pytest.mark.parametrize("index_format", WRITTEN_FORMATS)


@pytest.fixture(params=[("triton", "cpu")] if INTERPRETED else TARGETS, ids="-".join)
def on(request, monkeypatch, pose_as):  # noqa: F811
    """The options that choose a backend, and its device."""
    backend, device = request.param
    if INTERPRETED:
        monkeypatch.setattr(triton_backend, "hopper_refusal", lambda _: None)
        pose_as(90)
        interpret_like_a_gpu(monkeypatch)
    return {"backend": backend, "use_pdl": device == "cuda"}, device


def test_the_interpreter():
    run_interpreted(__file__, "-k", "triton-cpu")


@each_format
@each_pairing
def test_index_agrees_with_transformers_and_a_hadamard_matrix(on, interleaved, index_format):
    from transformers.models.deepseek_v32 import modeling_deepseek_v32 as modeling

    options, device = on
    inputs = index_inputs(3, 4, device)
    inputs["q"].normal_()
    inputs["keys"].normal_()
    cache, slots = dsa_plugin.new_index_cache(1, device=device), torch.arange(3, device=device)
    options |= {"interleaved": interleaved, "index_format": index_format}
    codes, weights = dsa_plugin.prepare_index(**inputs, kv_cache=cache, slots=slots, **options)

    vectors = torch.cat([inputs["q"], inputs["keys"][:, None]], dim=1).double()[None]
    cos, sin = (part.repeat(1, 1, 2) for part in inputs["cos_sin"][inputs["positions"]][None].chunk(2, dim=2))
    rotate = modeling.apply_rotary_pos_emb_interleave if interleaved else modeling.apply_rotary_pos_emb
    turned, _ = rotate(vectors[..., :64], vectors[..., :64], cos, sin, unsqueeze_dim=2)
    # transformers leaves interleaved pairs as two halves.
    vectors[..., :64] = turned.unflatten(3, (2, 32)).mT.flatten(3) if interleaved else turned
    hadamard = [[(-1) ** (row & column).bit_count() for column in range(128)] for row in range(128)]
    expected = vectors[0] @ vectors.new_tensor(hadamard) / 128**0.5

    keys = read_index_pages(cache, slots[:1], index_format)
    q_scales = weights / inputs["gates"] * (128 * 4) ** 0.5
    actual = torch.cat([codes.double() * q_scales[..., None], keys[:3, None]], dim=1)
    # Half a step of the codes, and two roundings to bf16.
    if index_format == "fp8":
        torch.testing.assert_close(actual, expected, rtol=2**-4, atol=0.02)
        torch.testing.assert_close(q_scales.log2(), q_scales.log2().round())
    else:
        torch.testing.assert_close(actual, expected, rtol=0, atol=expected.abs().max().item() / 254 + 0.02)
        assert codes.abs().amax(2).eq(127).all()


@each_format
@each_pairing
@pytest.mark.parametrize(("rows", "heads"), [(0, 32), (1, 64), (2, 32), (7, 3)])
def test_index_writes_the_references_bytes_and_skips_slots_outside_the_cache(
    on, rows, heads, interleaved, index_format
):
    options, device = on
    settings = {"interleaved": interleaved, "index_format": index_format}
    inputs = index_inputs(rows, heads, "cpu")
    inputs["q"][:, 0] = inputs["keys"][1:2] = 0
    inputs["positions"][5:] = torch.tensor([-3, POSITIONS])[: max(rows - 5, 0)]
    inputs["slots"] = torch.tensor([191, 0, -1, 192, 64, 63, 1])[:rows]
    expected_cache = poisoned(dsa_plugin.new_index_cache(3))
    expected = dsa_plugin.prepare_index(**inputs, kv_cache=expected_cache, **settings, backend="torch")

    inputs = {name: tensor.to(device) for name, tensor in inputs.items()}
    for name in ("positions", "slots"):
        inputs[name] = inputs[name].int().repeat_interleave(2)[1::2]
    pool = poisoned(dsa_plugin.new_index_cache(7, device=device))
    actual = dsa_plugin.prepare_index(**inputs, kv_cache=pool[1::2], **settings, **options)
    assert all(same_bytes(ours.cpu(), theirs) for ours, theirs in zip(actual, expected, strict=True))
    assert torch.equal(pool[1::2].cpu(), expected_cache)
    assert pool[::2].eq(0xA5).all()
    scales = index_planes(expected_cache, index_format)[1].view(torch.float32).flatten()
    assert (scales > 0).nonzero().flatten().tolist() == sorted({*inputs["slots"].tolist()} - {-1, 192})


@each_format
def test_a_warp_that_takes_several_tiles_writes_the_same_bytes(on, monkeypatch, index_format):
    """Five tiles, of which one warp takes three and the other two."""
    monkeypatch.setattr(triton_backend, "_MANY_ROWS", 2)
    test_index_writes_the_references_bytes_and_skips_slots_outside_the_cache(on, 2, 20, False, index_format)


@each_format
@pytest.mark.parametrize("page_size", [4, 64])
def test_stored_keys_are_the_formats_bytes(on, page_size, index_format):
    options, device = on
    keys, slots = index_inputs(12, 1, "cpu")["keys"], torch.randperm(3 * page_size)[:12]
    # Under a scale of 1, these fall halfway between split8's codes.
    keys[0], keys[0, 0], keys[1], keys[2, 70] = torch.arange(128) - 63.5, 127, 0, torch.finfo(keys.dtype).min
    if index_format == "split8":
        keys[3, 5], keys[4, 127], keys[5, 64] = torch.nan, torch.inf, -torch.inf
    slots[-1] = -1
    expected = poisoned(dsa_plugin.new_index_cache(3, page_size))
    dsa_plugin.write_index_keys(expected, slots, keys, index_format=index_format)

    pool = poisoned(dsa_plugin.new_index_cache(7, page_size, device))
    for places in (slots, slots[:0], torch.tensor([3 * page_size])):
        tokens = places.to(device), keys[: len(places)].to(device)
        store_index_keys(pool[1::2], *tokens, index_format=index_format, **options)
    assert torch.equal(pool[1::2].cpu(), expected)
    assert pool[::2].eq(0xA5).all()


@each_format
def test_the_index_kernels_compile_once_and_wait_for_the_one_before(monkeypatch, pose_as, tmp_path, index_format):  # noqa: F811
    monkeypatch.setattr(triton_backend, "hopper_refusal", lambda _: None)
    pose_as(90)
    kernels, options = compile_instead_of_launching(monkeypatch, 90), {"index_format": index_format}
    for rows, stride in [(1, 1), (16, 2), (17, 16)]:
        slots, cache = torch.arange(rows * stride)[stride - 1 :: stride], dsa_plugin.new_index_cache(rows)
        inputs = index_inputs(rows, 64, "cpu") | {"positions": slots, "slots": slots}
        dsa_plugin.prepare_index(**inputs, kv_cache=cache, **options)
        store_index_keys(cache, slots, inputs["keys"], **options)
    assert sorted(kernel.name for kernel in set(kernels)) == ["dsa_prepare_index", "dsa_store_index_keys"]
    for kernel in set(kernels):
        assert spilled_bytes(kernel, tmp_path) == 0
        assert re.search(r"griddepcontrol\.wait|(ld|st)\.global", kernel.asm["ptx"])[0] == "griddepcontrol.wait"


@pytest.mark.parametrize("reserved_slots", [0, 1])
def test_kv_is_stored_and_other_slots_are_skipped(on, reserved_slots):
    options, device = on
    latent, rope = kv_inputs(6, device)
    latent[1, 128:256] = 0
    pool = poisoned(dsa_plugin.new_kv_cache(21, device=device))
    cache, slots = pool[1::2], torch.tensor([9, 4, 0, -1, 10, 1 << 40], device=device)
    dsa_plugin.store_fp8_kv(cache, slots, latent, rope, reserved_slots=reserved_slots, **options)
    dsa_plugin.store_fp8_kv(cache, slots[:0], latent[:0], rope[:0], **options)

    stored = slice(3 - reserved_slots)
    assert pool.ne(0xA5).any(2).flatten().nonzero().flatten().tolist() == sorted((2 * slots[stored] + 1).tolist())
    tokens = read_kv(cache, slots[stored])
    assert torch.equal(tokens[:, 512:], rope[stored].double())
    actual, expected = (values.double().unflatten(1, (4, 128)) for values in (tokens[:, :512], latent[stored]))
    # Half an e4m3 step, which is fixed among the subnormals.
    assert ((actual - expected).abs() <= expected.abs() / 16 + expected.abs().amax(2, keepdim=True) / 448 / 1024).all()


@pytest.mark.gpu
def test_offsets_past_4_gib():
    slots = torch.tensor([5, 3_273_604, 6_547_207, 6_547_208], device="cuda")
    low_slots, kv = torch.arange(4, device="cuda"), kv_inputs(4, "cuda")
    large, small = (dsa_plugin.new_kv_cache(size, device="cuda") for size in (6_547_209, 4))
    dsa_plugin.store_fp8_kv(large, slots, *kv)
    dsa_plugin.store_fp8_kv(small, low_slots, *kv)
    assert torch.equal(large[slots], small)

    del large
    pages, inputs = torch.tensor([254_200, 254_201, 508_400, 508_401], device="cuda"), index_inputs(4, 32, "cuda")
    large, small = (dsa_plugin.new_index_cache(size, device="cuda") for size in (508_402, 4))
    dsa_plugin.prepare_index(**inputs, kv_cache=large, slots=pages * 64 + 63)
    dsa_plugin.prepare_index(**inputs, kv_cache=small, slots=low_slots * 64 + 63)
    assert small.any()
    assert torch.equal(large[pages], small)


@pytest.mark.gpu
def test_sizes_strides_and_alignment_compile_nothing(monkeypatch):
    import triton

    def run(rows, stride):
        slots = torch.arange(rows * stride, device="cuda")[stride - 1 :: stride]
        inputs = index_inputs(rows, 64, "cuda") | {"positions": slots, "slots": slots}
        inputs["cos_sin"] = inputs["cos_sin"][:rows]
        dsa_plugin.prepare_index(**inputs, kv_cache=dsa_plugin.new_index_cache(rows, device="cuda"))
        wide = torch.ones(rows, 511 + stride, dtype=torch.bfloat16, device="cuda")
        cache = dsa_plugin.new_kv_cache(rows, device="cuda")
        dsa_plugin.store_fp8_kv(cache, slots, wide[:, -512:], wide[:, -64:], reserved_slots=stride - 1)

    run(1, 1)
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
    for rows, stride in [(2, 1), (16, 2), (17, 3), (512, 16)]:
        run(rows, stride)
    assert not compiled


def test_the_ops_compile_into_one_graph():
    def both(inputs, index_cache, kv_cache, slots, kv):
        dsa_plugin.store_fp8_kv(kv_cache, slots, *kv)
        return *dsa_plugin.prepare_index(**inputs, kv_cache=index_cache, slots=slots), index_cache, kv_cache

    inputs, kv = index_inputs(2, 4, "cpu"), kv_inputs(2, "cpu")
    eager, compiled = (
        run(inputs, dsa_plugin.new_index_cache(1), dsa_plugin.new_kv_cache(2), torch.arange(2), kv)
        for run in (both, torch.compile(both, backend="aot_eager", fullgraph=True))
    )
    assert all(map(same_bytes, eager, compiled))


def test_bad_input_gives_one_error_with_every_fault():
    inputs = index_inputs(2, 4, "cpu") | {"kv_cache": dsa_plugin.new_index_cache(1), "slots": torch.arange(2)}
    faulty = {"keys": inputs["keys"].float(), "gates": inputs["gates"][:1], "slots": torch.ones(2)}
    with pytest.raises(ValueError, match=r"(?s)gates.shape is \[1, 4\].*slots.dtype.*keys.dtype is torch.float32"):
        dsa_plugin.prepare_index(**inputs | faulty)
    with pytest.raises(ValueError, match="triton needs a Hopper GPU, not cpu; torch can serve"):
        dsa_plugin.prepare_index(**inputs, backend="triton")
    with pytest.raises(ValueError, match="index_format is mxfp4, expected fp8 or split8"):
        dsa_plugin.prepare_index(**inputs, index_format="mxfp4")
    with pytest.raises(ValueError, match=r"(?s)store_index_keys.*slots.shape is \[1\].*keys.dtype is torch.float32"):
        store_index_keys(inputs["kv_cache"], torch.arange(1), faulty["keys"], index_format="split8")

    latent, rope = kv_inputs(2, "cpu")
    with pytest.raises(ValueError, match=r"(?s)expected torch.uint8.*rope.shape is \[1, 64\].*reserved_slots is -1"):
        dsa_plugin.store_fp8_kv(
            dsa_plugin.new_kv_cache(2, "bf16"), torch.arange(2), latent, rope[:1], reserved_slots=-1
        )
