"""`dsa-plugin demo`: one attention layer through a short conversation, checked against the reference."""

import time
from collections.abc import Callable

import torch
from rich import box
from rich.console import Console
from rich.table import Table

import dsa_plugin
from dsa_plugin.formats.index_cache import INDEX_DIM
from dsa_plugin.formats.kv_cache import QK_DIM
from dsa_plugin.lengths import row_lengths
from dsa_plugin.plan import ModelShape, make_plan

SHAPE = ModelShape(index_heads=32, heads=8, next_ns=(4,))  # GLM-5 on one of eight ranks, verifying three draft tokens
NEXT_N = SHAPE.next_ns[0]
# The tokens that each turn adds to each of two conversations.
TURNS = [(6000, 700), (1500, 2500), (900, 4000)]
_TOLERANCES = {"logits": 1e-3, "top-k": 0.0, "attention": 3e-3}


class Conversations:
    """Their paged caches. As in a server, a conversation's pages are scattered over a shared pool."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        count, pages = len(TURNS[0]), max(map(sum, zip(*TURNS, strict=True))) // SHAPE.page_size + 1
        self.table = torch.randperm(count * pages, dtype=torch.int32, device=device).view(count, pages)
        self.lengths = [0] * count
        self.index_cache = dsa_plugin.new_index_cache(count * pages, SHAPE.page_size, device)
        self.kv_cache = dsa_plugin.new_kv_cache(count * pages * SHAPE.page_size, SHAPE.kv_format, device)

    def random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, device=self.device)

    def append(self, conversation: int, tokens: int) -> None:
        positions = self.lengths[conversation] + torch.arange(tokens, device=self.device)
        slots = self.table[conversation, positions // SHAPE.page_size] * SHAPE.page_size + positions % SHAPE.page_size
        dsa_plugin.write_index_keys(self.index_cache, slots, self.random(tokens, INDEX_DIM))
        dsa_plugin.write_kv(self.kv_cache, slots, self.random(tokens, QK_DIM))
        self.lengths[conversation] += tokens

    def decode(self) -> dict[str, tuple[float, float]]:
        """One verify step: each stage's microseconds, and its error against the reference on the same input."""
        batch, rows, width = len(self.lengths), len(self.lengths) * NEXT_N, max(self.lengths)
        lengths = torch.tensor(self.lengths, dtype=torch.int32, device=self.device)
        visible, row_table = row_lengths(lengths, NEXT_N).flatten(), self.table.repeat_interleave(NEXT_N, dim=0)
        index_q, weights = dsa_plugin.quantize_index_queries(
            self.random(batch, NEXT_N, SHAPE.index_heads, INDEX_DIM), self.random(rows, SHAPE.index_heads)
        )
        q = self.random(rows, SHAPE.heads, QK_DIM).bfloat16()
        outcomes = {}

        def run(stage: str, call: Callable[[str], torch.Tensor], defined: torch.Tensor | slice) -> torch.Tensor:
            result, expected = call("auto"), call("torch")[defined].double()
            error = (result[defined] - expected).norm() / expected.norm()
            outcomes[stage] = self.microseconds(lambda: call("auto")), error.item()
            return result

        indexer = index_q, self.index_cache, weights, lengths, self.table, None, width
        in_window, whole = torch.arange(width, device=self.device) < visible[:, None], slice(None)
        logits = run("logits", lambda b: dsa_plugin.fp8_paged_mqa_logits(*indexer, backend=b), in_window)
        picks = run(
            "top-k", lambda b: dsa_plugin.topk(logits, visible, SHAPE.top_k, block_table=row_table, backend=b), whole
        )
        run("attention", lambda b: dsa_plugin.sparse_mla(q, self.kv_cache, picks, QK_DIM**-0.5, backend=b), whole)
        return outcomes

    def microseconds(self, call: Callable[[], torch.Tensor]) -> float:
        """Wall time of an eager call."""
        repeats = 100 if self.device.type == "cuda" else 1
        call().flatten()[0].item()
        began = time.perf_counter()
        for _ in range(repeats):
            result = call()
        result.flatten()[0].item()  # waits for the device
        return (time.perf_counter() - began) * 1e6 / repeats


def demo() -> None:
    """Run a short multi-turn conversation through paged caches and all three stages, with or without a GPU."""
    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    plan, console = make_plan(dsa_plugin.DSAConfig(), SHAPE, device), Console(highlight=False)
    console.print(
        f"On {torch.cuda.get_device_name() if device.type == 'cuda' else 'the CPU'}: logits={plan.logits_backend} "
        f"top-k={plan.topk_backend} attention={plan.attention_backend}"
    )
    table = Table("turn", "context lengths", "stage", "eager call, us", "error", box=box.SIMPLE_HEAD)
    conversations, wrong = Conversations(device), []
    for turn, additions in enumerate(TURNS, start=1):
        for conversation, tokens in enumerate(additions):
            conversations.append(conversation, tokens)
        for stage, (microseconds, error) in conversations.decode().items():
            table.add_row(str(turn), str(conversations.lengths)[1:-1], stage, f"{microseconds:.0f}", f"{error:.1e}")
            if not error <= _TOLERANCES[stage]:
                wrong.append(f"{stage} in turn {turn}")
    console.print(table)
    if wrong:
        raise SystemExit(f"These differ from the reference: {', '.join(wrong)}")
    if plan.attention_backend == "torch":
        console.print("Done. Without a Hopper GPU the reference is all that runs, so it was compared with itself.")
    else:
        console.print("Every stage matches the reference.")
