"""Seeded stand-ins for DeepSeek-V3.2 and GLM-5: one TP8 rank's attention and indexer, in four layers and an MTP layer.

Purely random weights pick greedy tokens by margins that rounding overturns, and accept no draft. Here each token has
a `successor` that wins by a wide margin, so every server generates the same text, while the other tokens'
log-probabilities still depend on attention. The MTP layer drafts that successor, except after the tokens that
`misleads_draft`: acceptance lengths are mixed and known in advance.
"""

import itertools
import json
import math
import random
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import save_file

from dsa_plugin.formats import index_cache, kv_cache
from e2e import block_fp8

VOCABULARY = 4096
END_OF_SEQUENCE = 1
_LAYERS = 4
_LOGPROB_TOLERANCE = 0.15
_SUCCESSOR_GAIN = 28.0  # Puts the successor's logit near 13; the others are standard normal.
_ATTENTION_GAIN = 2.0  # An average over 2048 values is small beside the residual stream.

_COMMON = {
    "dtype": "bfloat16",
    "vocab_size": VOCABULARY,
    "bos_token_id": 0,
    "eos_token_id": END_OF_SEQUENCE,
    "tie_word_embeddings": False,
    "hidden_act": "silu",
    "attention_bias": False,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "index_head_dim": 128,
    "index_topk": 2048,
    "num_hidden_layers": _LAYERS,
    "first_k_dense_replace": _LAYERS,
    "intermediate_size": 2304,
    # SGLang always builds the MTP layer with experts.
    "num_nextn_predict_layers": 1,
    "moe_layer_freq": 1,
    "moe_intermediate_size": 256,
    "n_routed_experts": 16,
    "n_shared_experts": 1,
    "num_experts_per_tok": 4,
    "n_group": 1,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
}


@dataclass(frozen=True)
class StandIn:
    config: dict[str, Any]
    query_gain: float  # Brings the attention scores' standard deviation to 1.5.
    real_layers: int
    fp8_logprob_tolerance: float  # FP8 GEMMs also round their activations.

    @property
    def layers(self) -> int:
        return int(self.config["num_hidden_layers"])

    @property
    def has_fp8_weights(self) -> bool:
        return "quantization_config" in self.config

    @property
    def weight_bytes(self) -> int:
        shapes = self._shapes().items()
        return sum(math.prod(shape) * (1 if self._is_fp8(name, shape) else 2) for name, shape in shapes)

    @property
    def logprob_tolerance(self) -> float:
        """Root mean square over a request, between two correct servers."""
        return self.fp8_logprob_tolerance if self.has_fp8_weights else _LOGPROB_TOLERANCE

    @property
    def cache_bytes_per_token(self) -> int:
        """With FP8 KV, the MTP layer included."""
        indexers = sum(name.endswith("indexer.wk.weight") for name in self._shapes())
        return (self.layers + 1) * kv_cache.TOKEN_BYTES["fp8"] + indexers * index_cache.token_bytes("fp8")

    def with_weights(self, *, fp8: bool) -> Self:
        """In FP8, they are the bf16 ones, rounded."""
        config = {name: value for name, value in self.config.items() if name != "quantization_config"}
        return replace(self, config=config | ({"quantization_config": block_fp8.QUANTIZATION_CONFIG} if fp8 else {}))

    def at_real_depth(self) -> Self:
        config = self.config | dict.fromkeys(("num_hidden_layers", "first_k_dense_replace"), self.real_layers)
        if pattern := self.config.get("indexer_types"):
            config["indexer_types"] = list(itertools.islice(itertools.cycle(pattern), self.real_layers))
        return replace(self, config=config)

    def write_config(self, folder: Path, **overrides: Any) -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config | overrides, indent=1))
        return folder

    def write(self, folder: Path) -> Path:
        self.write_config(folder)
        shapes = self._shapes()
        with ThreadPoolExecutor() as pool:
            weights = dict(itertools.chain.from_iterable(pool.map(self._entries, shapes, shapes.values())))
        _plant_successors(weights, self.layers)
        save_file(weights, folder / "model.safetensors")
        return folder

    def _is_fp8(self, name: str, shape: tuple[int, ...]) -> bool:
        return self.has_fp8_weights and block_fp8.is_quantized(name, shape)

    def _entries(self, name: str, shape: tuple[int, ...]) -> Iterable[tuple[str, torch.Tensor]]:
        weight = self._random_weight(name, shape)
        return (block_fp8.quantize(name, weight) if self._is_fp8(name, shape) else {name: weight}).items()

    def _random_weight(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        if len(shape) == 1:
            return torch.full(shape, 0.0 if name.endswith("bias") else 1.0, dtype=torch.bfloat16)
        # More layers add less each, or together they would drown the embedding that decides the successor.
        share = _LAYERS / self.layers
        gains = {"q_b_proj": self.query_gain, "o_proj": _ATTENTION_GAIN * share, "down_proj": share, "eh_proj": 0.5}
        spread = 1.0 if "embed_tokens" in name else gains.get(name.split(".")[-2], 1.0) * shape[1] ** -0.5
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        return torch.empty(shape).normal_(std=spread, generator=generator).bfloat16()

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        hidden = self.config["hidden_size"]
        shapes: dict[str, tuple[int, ...]] = {
            "model.embed_tokens.weight": (VOCABULARY, hidden),
            "model.norm.weight": (hidden,),
            "lm_head.weight": (VOCABULARY, hidden),
        }
        for layer in range(self.layers + 1):
            shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in self._layer_shapes(layer).items()}
        return shapes

    def _layer_shapes(self, layer: int) -> dict[str, tuple[int, ...]]:
        size = self.config
        hidden, heads, query_rank = size["hidden_size"], size["num_attention_heads"], size["q_lora_rank"]
        latent, rope, nope, value = (
            size[name] for name in ("kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim")
        )
        shapes: dict[str, tuple[int, ...]] = {
            "input_layernorm.weight": (hidden,),
            "post_attention_layernorm.weight": (hidden,),
            "self_attn.q_a_proj.weight": (query_rank, hidden),
            "self_attn.q_a_layernorm.weight": (query_rank,),
            "self_attn.q_b_proj.weight": (heads * (nope + rope), query_rank),
            "self_attn.kv_a_proj_with_mqa.weight": (latent + rope, hidden),
            "self_attn.kv_a_layernorm.weight": (latent,),
            "self_attn.kv_b_proj.weight": (heads * (nope + value), latent),
            "self_attn.o_proj.weight": (hidden, heads * value),
        }
        if layer == self.layers or "indexer_types" not in size or size["indexer_types"][layer] == "full":
            index_heads, index_dim = size["index_n_heads"], size["index_head_dim"]
            shapes |= {
                "self_attn.indexer.wq_b.weight": (index_heads * index_dim, query_rank),
                "self_attn.indexer.wk.weight": (index_dim, hidden),
                "self_attn.indexer.k_norm.weight": (index_dim,),
                "self_attn.indexer.k_norm.bias": (index_dim,),
                "self_attn.indexer.weights_proj.weight": (index_heads, hidden),
            }
        mlps = {"mlp": size["intermediate_size"]}
        if layer == self.layers:
            experts = size["n_routed_experts"]
            names = ["mlp.shared_experts", *(f"mlp.experts.{expert}" for expert in range(experts))]
            mlps = dict.fromkeys(names, size["moe_intermediate_size"])
            shapes |= {
                "enorm.weight": (hidden,),
                "hnorm.weight": (hidden,),
                "eh_proj.weight": (hidden, 2 * hidden),
                "shared_head.norm.weight": (hidden,),
                "mlp.gate.weight": (experts, hidden),
                "mlp.gate.e_score_correction_bias": (experts,),
            }
        for name, width in mlps.items():
            shapes[f"{name}.gate_proj.weight"] = shapes[f"{name}.up_proj.weight"] = (width, hidden)
            shapes[f"{name}.down_proj.weight"] = (hidden, width)
        return shapes


def successor(token: int) -> int:
    """The greedy token after `token`. One cycle runs through the whole vocabulary."""
    return (1229 * token + 351) % VOCABULARY


def continuation(prompt: list[int], count: int) -> list[int]:
    """The greedy reply."""
    return list(itertools.accumulate(range(count), lambda token, _: successor(token), initial=prompt[-1]))[1:]


def random_prompt(length: int, seed: int) -> list[int]:
    return random.Random(seed).choices(range(VOCABULARY), k=length)


def misleads_draft(token: int) -> bool:
    """Whether the MTP layer mistakes `token` for another, and so drafts a wrong successor."""
    return token < VOCABULARY // 4


def _plant_successors(weights: dict[str, torch.Tensor], mtp_layer: int) -> None:
    """A misleading token has another token's embedding, in the other half of the hidden state.

    The target tells the halves apart. The MTP layer's input projection adds them together.
    """
    embeddings = weights["model.embed_tokens.weight"]
    hidden = embeddings.shape[1]
    half = hidden // 2
    misleading = torch.tensor([misleads_draft(token) for token in range(VOCABULARY)])
    first, second = embeddings.split(half, dim=1)
    first *= 2**0.5
    second.zero_()
    second[misleading] = first[~misleading][: int(misleading.sum())]
    first[misleading] = 0

    successors = [successor(token) for token in range(VOCABULARY)]
    weights["lm_head.weight"][successors] += embeddings * (_SUCCESSOR_GAIN / hidden)

    from_embedding = weights[f"model.layers.{mtp_layer}.eh_proj.weight"][:, :hidden].zero_()
    from_embedding[:half] = torch.eye(half, dtype=from_embedding.dtype).repeat(1, 2)


DEEPSEEK_V32 = StandIn(
    _COMMON
    | {
        "architectures": ["DeepseekV32ForCausalLM"],
        "model_type": "deepseek_v32",
        "hidden_size": 7168,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "q_lora_rank": 1536,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
        "index_n_heads": 64,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 163840,
        "rope_theta": 10000,
        "rope_scaling": {
            "type": "yarn",
            "factor": 40,
            "beta_fast": 32,
            "beta_slow": 1,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "original_max_position_embeddings": 4096,
        },
    },
    query_gain=0.8,
    real_layers=61,
    fp8_logprob_tolerance=0.25,
)
GLM_5 = StandIn(
    _COMMON
    | {
        "architectures": ["GlmMoeDsaForCausalLM"],
        "model_type": "glm_moe_dsa",
        "hidden_size": 6144,
        "num_attention_heads": 8,
        "num_key_value_heads": 8,
        "q_lora_rank": 2048,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "index_n_heads": 32,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 202752,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1000000},
        "rope_interleave": True,
        "indexer_rope_interleave": True,
        # Two layers reuse the first one's picks, and every draft step reuses draft extend's.
        "indexer_types": ["full", "shared", "shared", "full"],
        "index_share_for_mtp_iteration": True,
    },
    query_gain=1.5,
    real_layers=78,
    fp8_logprob_tolerance=_LOGPROB_TOLERANCE,
)
STAND_INS = {"deepseek": DEEPSEEK_V32, "glm": GLM_5}
