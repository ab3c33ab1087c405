"""Indexer-like inputs from the attention of a small pretrained model, which is not a DSA model and has no indexer.

A key joins two of a layer's 64-wide key heads. As in an indexer, it is normalized and its first half gets RoPE. A query
head joins two of the heads that attend to those: nine pairs a token, so consecutive tokens supply the 32 heads. The
model has no head weights, so they are Gaussian. There is no causal mask, so that every query has as many keys.
"""

import argparse
import inspect
from collections.abc import Callable
from functools import cache, partial
from pydoc_data.topics import topics

import torch
from torch.nn.functional import layer_norm

from dsa_plugin.formats.index_cache import INDEX_DIM
from tools.recall.sets import Inputs

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS = (1, 6, 12)
TOKENS = 1 << 15
# The model was trained on 8k tokens, and short windows are quick. RoPE is then applied for the whole text.
WINDOW = 1024
HEADS = 32
HEAD_DIM = 64
GROUP = 3  # query heads to a key head


@cache
@torch.no_grad()
def _projections() -> tuple[dict[tuple[int, str], torch.Tensor], torch.Tensor]:
    """Queries and keys before RoPE, `[tokens, heads, 64]` by layer and name, and RoPE's frequencies."""
    from transformers import AutoModel, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    prose, code = "\n".join(topics[name] for name in sorted(topics)), inspect.getsource(argparse)
    halves = tokenizer([prose, code], truncation=True, max_length=TOKENS // 2, return_tensors="pt").input_ids
    model = AutoModel.from_pretrained(MODEL, dtype=torch.float32)
    model.layers = model.layers[: max(LAYERS) + 1]
    outputs: dict[tuple[int, str], list[torch.Tensor]] = {(n, name): [] for n in LAYERS for name in "qk"}
    for (layer, name), windows in outputs.items():
        projection = getattr(model.layers[layer].self_attn, f"{name}_proj")
        projection.register_forward_hook(lambda _module, _args, out, windows=windows: windows.append(out[0]))
    for window in halves.view(-1, 1, WINDOW):
        model(window, use_cache=False)
    heads = {key: torch.cat(windows).view(TOKENS, -1, HEAD_DIM) for key, windows in outputs.items()}
    return heads, model.rotary_emb.inv_freq


def _rope(vectors: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
    x, y, rest = vectors.split([HEAD_DIM // 2, HEAD_DIM // 2, HEAD_DIM], dim=-1)
    return torch.cat([x * angles.cos() - y * angles.sin(), y * angles.cos() + x * angles.sin(), rest], dim=-1)


def activations(layer: int, queries: int) -> Inputs:
    heads, frequencies = _projections()
    angles = torch.arange(TOKENS)[:, None] * frequencies
    keys = _rope(layer_norm(heads[layer, "k"][:, :2].flatten(1), (INDEX_DIM,)), angles)

    pairs = torch.cartesian_prod(torch.arange(GROUP), GROUP + torch.arange(GROUP))
    span = -(-HEADS // len(pairs))
    positions = torch.linspace(WINDOW // 2, TOKENS - span, queries).long()[:, None] + torch.arange(span)
    q = _rope(heads[layer, "q"][positions][:, :, pairs].flatten(-2), angles[positions, None])
    # Loading the model may draw from the generator, and only the first layer's set does that.
    weights = torch.randn(queries, HEADS, generator=torch.Generator().manual_seed(torch.initial_seed()))
    return Inputs(keys, q.flatten(1, 2)[:, :HEADS], weights)


MODEL_SETS: dict[str, Callable[[int], Inputs]] = {f"model-layer-{n}": partial(activations, n) for n in LAYERS}
