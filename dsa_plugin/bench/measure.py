"""Times one case: our chain, stock SGLang's, and the fastest mix of public kernels."""

import functools
import statistics
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

import dsa_plugin
from dsa_plugin.bench import peers
from dsa_plugin.bench.cases import TOP_K, Case
from dsa_plugin.bench.contest import OURS, require_close, require_picks
from dsa_plugin.bench.peers import Peer, Stage
from dsa_plugin.bench.timing import graph_microseconds
from dsa_plugin.bench.workload import SOFTMAX_SCALE, Layer, Pools, Workload
from dsa_plugin.logits.op import paged_mqa_logits
from dsa_plugin.versions import installed_versions

# Each peer column, and the KV format on which ours is compared with it.
COMPARISONS = {"stock_fp8": "fp8", "best_fp8": "fp8", "stock_bf16": "bf16"}
IndexerInputs = tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]


class Variant(NamedTuple):
    """Which of our kernels are timed."""

    backend: str = "auto"
    index_format: str = "fp8"


@dataclass
class Result:
    case: Case
    chains_us: dict[str, float] = field(default_factory=dict)
    stages_us: dict[str, dict[str, float]] = field(default_factory=dict)
    missing_peers: dict[str, str] = field(default_factory=dict)
    index_format: str = "fp8"

    def floor_us(self, kv_format: str) -> float:
        return self.case.floor_us(kv_format, self.index_format)

    def speedup(self, peer: str) -> float | None:
        return self.chains_us[peer] / self.chains_us[f"ours_{COMPARISONS[peer]}"] if peer in self.chains_us else None

    def as_json(self) -> dict[str, Any]:
        return {
            **self.case._asdict(),
            "chains_us": self.chains_us,
            "speedups": {peer: self.speedup(peer) for peer in COMPARISONS},
            "floors_us": {kv_format: self.floor_us(kv_format) for kv_format in peers.ATTENTION},
            "stages_us": self.stages_us,
            "missing_peers": self.missing_peers,
        }


def mean_speedups(results: list[Result]) -> dict[str, float]:
    """Geometric means, against each peer that ran every case."""
    ratios = {peer: [ratio for result in results if (ratio := result.speedup(peer))] for peer in COMPARISONS}
    return {peer: statistics.geometric_mean(ratios[peer]) for peer in ratios if len(ratios[peer]) == len(results)}


def environment() -> dict[str, str]:
    return {"gpu": torch.cuda.get_device_name(), **installed_versions()}


class _Measurement:
    def __init__(self, case: Case, pools: Pools, ours: Variant) -> None:
        self.work, self.result, self.ours = Workload(case, pools), Result(case, index_format=ours.index_format), ours
        self.stages: dict[str, dict[str, Stage]] = {}

    def indexer_inputs(self, layer: Layer, index_format: str, requests: int | None) -> IndexerInputs:
        work, (q, weights) = self.work, self.work.queries[index_format]
        q, weights = q[:requests], weights[: requests and requests * work.case.next_n]
        return q, layer.index_caches[index_format], weights, work.context_lens[:requests], work.table[:requests]

    def logits(self, layer: Layer, variant: Variant | None = None, requests: int | None = None) -> torch.Tensor:
        backend, index_format = variant or self.ours
        inputs = self.indexer_inputs(layer, index_format, requests)
        return paged_mqa_logits(index_format, *inputs, None, self.work.width, backend=backend)

    def topk(self, logits: torch.Tensor, backend: str | None = None) -> torch.Tensor:
        lengths, table = self.work.row_lengths, self.work.row_table
        return dsa_plugin.topk(logits, lengths, TOP_K, block_table=table, backend=backend or self.ours.backend)

    def attention(self, cache: torch.Tensor, picks: torch.Tensor, backend: str | None = None) -> torch.Tensor:
        q = self.work.q[: len(picks)]
        return dsa_plugin.sparse_mla(q, cache, picks, SOFTMAX_SCALE, backend=backend or self.ours.backend)

    def select(self, layer: Layer, backend: str | None = None, requests: int | None = None) -> torch.Tensor:
        index_format = self.ours.index_format
        inputs = self.indexer_inputs(layer, index_format, requests)
        return dsa_plugin.select_tokens(*inputs, TOP_K, index_format=index_format, backend=backend or self.ours.backend)

    def our_chain(self, kv_format: str, layer: Layer) -> torch.Tensor:
        return self.attention(layer.kv_caches[kv_format], self.select(layer))

    def time_stage(self, stage: str, ours: Stage, rivals: dict[str, Peer], calls: list[tuple[Any, ...]]) -> None:
        kernels = self.stages[stage] = {OURS: ours}
        for name, peer in rivals.items():
            try:
                if kernel := peer(self.work):
                    kernels[name] = kernel
            except ImportError as error:
                self.result.missing_peers[name] = str(error)
        self.result.stages_us[stage] = {
            name: graph_microseconds(functools.partial(_apply, kernel), calls) for name, kernel in kernels.items()
        }

    def time_stages(self) -> None:
        """Each kernel on its own, checked against the reference on the first layer."""
        layers, length = self.work.layers, int(self.work.row_lengths[0])
        self.time_stage("logits", self.logits, peers.LOGITS, [(layer,) for layer in layers])
        by_format = {keys: self.logits(layers[0], Variant("torch", keys), 1) for keys in layers[0].index_caches}
        for name, kernel in self.stages["logits"].items():
            reference = by_format[self.ours.index_format if name == OURS else "fp8"]
            require_close(name, kernel(layers[0])[0, :length], reference[0, :length])

        logits = [self.logits(layer) for layer in layers]
        self.time_stage("topk", self.topk, peers.TOPK, [(scores,) for scores in logits])
        expected = self.topk(logits[0], "torch").sort().values
        for name, kernel in self.stages["topk"].items():
            require_close(name, kernel(logits[0]).sort().values, expected)

        picks = [self.topk(scores) for scores in logits]
        for kv_format, rivals in peers.ATTENTION.items():
            calls = [(layer.kv_caches[kv_format], chosen) for layer, chosen in zip(layers, picks, strict=True)]
            self.time_stage(f"attention_{kv_format}", self.attention, rivals, calls)
            expected = self.attention(calls[0][0], picks[0][:4], "torch")
            for name, kernel in self.stages[f"attention_{kv_format}"].items():
                require_close(name, kernel(*calls[0]).reshape(len(picks[0]), -1)[:4], expected)

    def peer_chain(self, kv_format: str, names: list[str]) -> float:
        logits, topk, attend = (self.stages[s][name] for s, name in zip(_stages(kv_format), names, strict=True))
        return graph_microseconds(
            lambda layer: attend(layer.kv_caches[kv_format], topk(logits(layer))), self.work.layers
        )

    def time_chains(self) -> None:
        chains, first = self.result.chains_us, self.work.layers[0]
        require_picks(OURS, self.select(first)[0], self.select(first, "torch", 1)[0])
        for kv_format, rivals in peers.ATTENTION.items():
            ours = functools.partial(self.our_chain, kv_format)
            chains[f"ours_{kv_format}"] = graph_microseconds(ours, self.work.layers)
            stock = [next(iter(kernels)) for kernels in (peers.LOGITS, peers.TOPK, rivals)]
            if not self.result.missing_peers.keys() & stock:
                chains[f"stock_{kv_format}"] = self.peer_chain(kv_format, stock)
        if "stock_fp8" in chains:
            stages = [self.result.stages_us[stage] for stage in _stages("fp8")]
            best = [min((us, name) for name, us in times.items() if name != OURS) for times in stages]
            mixed = self.peer_chain("fp8", [name for _, name in best])
            chains["best_fp8"] = min(chains["stock_fp8"], mixed, sum(us for us, _ in best))


def _apply(kernel: Stage, arguments: tuple[Any, ...]) -> torch.Tensor:
    return kernel(*arguments)


def _stages(kv_format: str) -> tuple[str, str, str]:
    return "logits", "topk", f"attention_{kv_format}"


def measure(case: Case, pools: Pools, ours: Variant) -> Result:
    measurement = _Measurement(case, pools, ours)
    measurement.time_stages()
    measurement.time_chains()
    return measurement.result
