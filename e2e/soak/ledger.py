"""How often each event happened, and sample replies of each to compare with stock."""

from collections import Counter, defaultdict

import torch

from e2e.server import Server
from e2e.soak.client import Event, Reply, send_batch

_LATEST_SAMPLES = 3


class Ledger:
    def __init__(self) -> None:
        self.counts: Counter[Event] = Counter()
        self.samples: dict[Event, list[Reply]] = defaultdict(list)

    def add(self, reply: Reply) -> None:
        """Keeps each event's first reply and its latest few."""
        self.counts.update(reply.events)
        if reply.logprobs is not None:
            for event in reply.events:
                self.samples[event].append(reply)
                del self.samples[event][1:-_LATEST_SAMPLES]

    def differences_from(self, stock: Server) -> dict[Event, float]:
        """For each event, the largest root mean square difference in a sample's log-probabilities."""
        replies = list(dict.fromkeys(reply for samples in self.samples.values() for reply in samples))
        answers = send_batch(stock, [reply.request for reply in replies])
        rms = {ours: _rms_difference(ours, theirs) for ours, theirs in zip(replies, answers, strict=True)}
        return {event: max(map(rms.__getitem__, samples)) for event, samples in self.samples.items()}


def _rms_difference(ours: Reply, theirs: Reply) -> float:
    assert ours.logprobs is not None
    assert theirs.logprobs is not None
    return (ours.logprobs - theirs.logprobs).square().mean().sqrt().nan_to_num(torch.inf).item()
