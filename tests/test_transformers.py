"""Our three stages against the attention layers of transformers, with both styles of RoPE."""

import importlib

import pytest
import torch
import transformers
from inputs import relative_error

import dsa_plugin

LENGTH, NEXT_N, TOP_K, HEADS = 640, 4, 128, 4
MODELS = [
    ("deepseek_v32", "DeepseekV32", 64, "apply_rotary_pos_emb"),
    ("glm_moe_dsa", "GlmMoeDsa", 32, "apply_rotary_pos_emb_interleave"),
]


def our_picks(indexer, rotate, hidden, q_lora, angles, table):
    q, keys = indexer.wq_b(q_lora).unflatten(2, (-1, 128)), indexer.k_norm(indexer.wk(hidden)).unsqueeze(2)
    q[..., :64], keys[..., :64] = rotate(q[..., :64], keys[..., :64], *angles, unsqueeze_dim=2)
    cache = dsa_plugin.new_index_cache(table.numel())
    dsa_plugin.write_index_keys(cache, slots_of(table), keys[0, :, 0])
    q, weights = dsa_plugin.quantize_index_queries(q[:, -NEXT_N:], indexer.weights_proj(hidden)[0, -NEXT_N:])
    return dsa_plugin.select_tokens(q, cache, weights, torch.tensor([LENGTH], dtype=torch.int32), table, TOP_K)


def our_output(layer, rotate, hidden, q_lora, angles, table, picks, kv_format):
    q_nope, q_rope = layer.q_b_proj(q_lora).unflatten(2, (HEADS, -1)).tensor_split([layer.qk_nope_head_dim], 3)
    latent, k_rope = layer.kv_a_proj_with_mqa(hidden).tensor_split([512], 2)
    q_rope, k_rope = rotate(q_rope, k_rope.unsqueeze(2), *angles, unsqueeze_dim=2)
    cache = dsa_plugin.new_kv_cache(LENGTH, kv_format)
    dsa_plugin.write_kv(cache, slots_of(table), torch.cat([layer.kv_a_layernorm(latent)[0], k_rope[0, :, 0]], 1))
    to_keys, to_values = layer.kv_b_proj.weight.unflatten(0, (HEADS, -1)).tensor_split([layer.qk_nope_head_dim], 1)
    q = torch.cat([torch.einsum("thd,hdc->thc", q_nope[0], to_keys), q_rope[0]], 2)[-NEXT_N:].bfloat16()
    out = dsa_plugin.sparse_mla(q, cache, picks, layer.scaling)
    return layer.o_proj(torch.einsum("thc,hdc->thd", out.float(), to_values).flatten(1))


def slots_of(table):
    return (table.T * 64 + torch.arange(64)).flatten().int()


@pytest.mark.parametrize(("package", "prefix", "index_heads", "index_rope"), MODELS)
@torch.no_grad()
def test_a_layer_agrees(package, prefix, index_heads, index_rope):
    modeling = importlib.import_module(f"transformers.models.{package}.modeling_{package}")
    config = getattr(transformers, f"{prefix}Config")(
        num_hidden_layers=1,
        vocab_size=8,
        intermediate_size=8,
        hidden_size=256,
        q_lora_rank=128,
        num_attention_heads=HEADS,
        num_key_value_heads=HEADS,
        index_n_heads=index_heads,
        index_topk=TOP_K,
        attn_implementation="eager",
    )
    model, seen = getattr(transformers, f"{prefix}Model")(config).eval(), {}
    layer, table = model.layers[0].self_attn, torch.randperm(LENGTH // 64).int()[None]
    for module in layer.modules():
        if isinstance(module, torch.nn.Linear):
            module.reset_parameters()
    layer.q_b_proj.weight *= 5  # a softmax sharp enough for the scores to matter
    # Hooks, because the arguments of these layers change from one release to the next.
    for module in (model.layers[0].input_layernorm, model.rotary_emb, layer.q_a_layernorm, layer.indexer, layer.o_proj):
        module.register_forward_hook(lambda module, _, output: seen.update({module: output}))
    model(inputs_embeds=torch.randn(1, LENGTH, 256), use_cache=False)
    hidden, angles, q_lora = seen[model.layers[0].input_layernorm], seen[model.rotary_emb], seen[layer.q_a_layernorm]
    their_picks, expected = slots_of(table)[seen[layer.indexer][0, -NEXT_N:]], seen[layer.o_proj][0, -NEXT_N:].double()

    picks = our_picks(layer.indexer, getattr(modeling, index_rope), hidden, q_lora, angles, table)
    # Theirs are not quantized, so a few picks at the cutoff differ. Unrelated picks would share a fifth.
    assert min(torch.isin(ours, theirs).float().mean() for ours, theirs in zip(picks, their_picks, strict=True)) > 0.93

    rotate = modeling.apply_rotary_pos_emb_interleave
    # Rounding alone is off by 0.17% in bf16 and 2.6% in e4m3, in the values and again in the scores.
    for kv_format, tolerance in (("bf16", 0.007), ("fp8", 0.06)):
        out = our_output(layer, rotate, hidden, q_lora, angles, table, their_picks, kv_format)
        assert relative_error(out, expected) < tolerance
