"""The servers that the GPU tests start, the requests that each one answers, and what is kept of the answers."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from server_probe import COMPARED_TOKENS, CONTEXT

from dsa_plugin.formats.split8 import ONE_PASS_LENGTH
from e2e.server import Server, mtp_flags
from e2e.stand_in import STAND_INS, VOCABULARY, random_prompt


def _every_stage(backend):
    return " ".join(f"--dsa-plugin-{stage}-backend {backend}" for stage in ("logits", "topk", "attention"))


KERNEL_FLAGS = {
    "stock": "--no-dsa-plugin",
    "plugin": "",
    "cute_logits": "--use-cute-dsl-indexer-logits",
    "deep_gemm": "--no-use-cute-dsl-indexer-logits",
    "triton": _every_stage("triton"),
    "reference": _every_stage("torch"),
    "wrong_picks": "",
    "shadow": "--dsa-plugin-shadow",
}
# The second request grows past the top-k size. They end at different times, so graphs run both full and padded.
# No two share a position, which is how the probe tells their draft outputs apart.
PROMPTS = [random_prompt(length, seed=length) for length in (300, 2010, 3060, 4990, 7150)]
NEW_TOKENS = [72, 96, 80, 88, 104]
# A second turn of the third request. Its prefill is past the top-k size from the first row, so stock takes no shortcut.
FIRST_TURN, SECOND_TURN = PROMPTS[2], random_prompt(128, seed=0)
# Decoding these takes the context across the top-k size.
GROWING_PROMPT, GROWTH = random_prompt(2000, seed=2000), 200
# Decoding these takes a row of split8 keys from one pass to two.
LONG_PROMPT, LONG_GROWTH = random_prompt(ONE_PASS_LENGTH - 4, seed=1), 48
PROBED_TOKENS = list(range(0, VOCABULARY, 64))
_LOGPROBS = {"return_logprob": True, "token_ids_logprob": PROBED_TOKENS}

_FLAGS = f"""--context-length {CONTEXT} --max-total-tokens {4 * CONTEXT} --max-running-requests 6
    --mem-fraction-static 0.95 --chunked-prefill-size 2048 --cuda-graph-bs-decode 2 6"""


@dataclass(frozen=True)
class Run:
    model: str
    kernels: str
    steps: int = 0
    graphs: bool = True
    kv: str = "fp8_e4m3"
    stock_fusion: bool = True
    index_format: str = "fp8"
    fp8_weights: bool = False

    def __str__(self):
        mode = ("graphs" if self.graphs else "eager") + ("" if self.stock_fusion else "-unfused")
        keys = "" if self.index_format == "fp8" else f"-{self.index_format}"
        return f"{self.checkpoint}-{self.kernels}-{self.kv}-mtp{self.steps}-{mode}{keys}"

    @property
    def stand_in(self):
        return STAND_INS[self.model].with_weights(fp8=self.fp8_weights)

    @property
    def checkpoint(self):
        return self.model + ("-fp8-weights" if self.fp8_weights else "")

    @property
    def baseline(self):
        """Stock reads only FP8 keys, and would decode bf16 KV with FlashAttention 3, which these tests lack."""
        stock_serves = self.kv == "fp8_e4m3" and self.index_format == "fp8"
        return replace(self, kernels="stock" if stock_serves else "reference", graphs=True)

    @property
    def prefill_graph(self):
        """They are slow to capture, so only the plainest servers have one."""
        return self.graphs and self.stock_fusion and not self.steps and not self.fp8_weights

    @property
    def profiled(self):
        return self.graphs and self.kernels not in ("reference", "wrong_picks")

    @property
    def decodes_a_prompt(self):
        return self.graphs and self.kernels in ("plugin", "cute_logits")

    @property
    def decodes_a_long_row(self):
        return self.index_format == "split8" and not self.steps

    @property
    def flags(self):
        flags = [_FLAGS, KERNEL_FLAGS[self.kernels], f"--kv-cache-dtype {self.kv}", *mtp_flags(self.steps)]
        if self.index_format != "fp8":
            flags += [f"--dsa-plugin-index-format {self.index_format}"]
        if self.decodes_a_long_row:
            flags += [f"--context-length {ONE_PASS_LENGTH + 2048} --max-total-tokens {ONE_PASS_LENGTH + 2 * CONTEXT}"]
        if not self.graphs:
            flags += ["--disable-decode-cuda-graph"]
        if self.kernels == "reference":  # Its attention is too slow for whole prompts.
            flags += [f"--dsa-prefill-backend {'flashmla_kv' if self.kv == 'fp8_e4m3' else 'flashmla_sparse'}"]
        flags += ["--cuda-graph-bs-prefill 2048" if self.prefill_graph else "--disable-prefill-cuda-graph"]
        return " ".join(flags).split()


@dataclass
class Prefill:
    logprobs: torch.Tensor  # `[scored tokens, probed tokens]`
    cached_tokens: int


@dataclass
class Outcome:
    log: str
    listening_on: set[str]
    tokens: list[list[int]]
    logprobs: list[torch.Tensor]  # For each request, `[new tokens, probed tokens]`.
    long_row_logprobs: list[torch.Tensor]  # Likewise, if the run `decodes_a_long_row`.
    accepted_drafts: list[list[int] | None]  # For each request, how many rounds accepted 0, 1, ... drafts.
    draft_outputs: torch.Tensor
    first_layer_caches: list[torch.Tensor]
    graph_kernels: list[list[str]]
    graph_streams: list[int]  # For each replay, how many the driver spread it over.
    second_turn: Prefill
    # Of the second turn. Decode is in graphs, and a prefill graph stops for the indexer and for attention.
    kernels_outside_graphs: list[str]
    decoded_and_prefilled: tuple[torch.Tensor, Prefill] | None


def install_probe(folder):
    distribution = folder / "server_probe-0.dist-info"
    distribution.mkdir()
    (distribution / "METADATA").write_text("Metadata-Version: 2.1\nName: server-probe\nVersion: 0\n")
    (distribution / "entry_points.txt").write_text("[sglang.srt.plugins]\nserver_probe = server_probe:register\n")


def serve(run, folder):
    """`folder` holds the models and the probe's entry point, and receives the server's log."""
    probe_file = folder / f"{run}.probe.pt"
    variables = {
        "PYTHONPATH": os.pathsep.join([str(folder), str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")]),
        "OMP_NUM_THREADS": "1",
        "SGLANG_DISABLE_DSA_INDEXER_FUSION": "0" if run.stock_fusion else "1",
        "PROBE_FILE": str(probe_file),
        "PROBE_DRAFTS": "1" if run.steps else "",
        "PROBE_WRONG_PICKS": "1" if run.kernels == "wrong_picks" else "",
    }
    with Server(folder / run.checkpoint, folder / f"{run}.log", run.flags, variables) as server:
        server.wait_until_ready()
        replies = server.generate(PROMPTS, NEW_TOKENS, **_LOGPROBS)
        long_rows = server.generate([LONG_PROMPT], [LONG_GROWTH], **_LOGPROBS) if run.decodes_a_long_row else []
        details = [reply["meta_info"] for reply in replies]
        draft_outputs = _flush(server, probe_file)["drafts"]
        caches = first_layer_caches(server, probe_file) if run.graphs else []
        second_turns = []
        turns = (
            lambda: server.generate([FIRST_TURN], [12]),
            lambda: second_turns.append(_prefill(server, FIRST_TURN, SECOND_TURN)),
        )
        if run.profiled:
            replays, launches = server.profile_graphs(turns[0]), server.profile(turns[1])
        else:
            replays = launches = []
            for turn in turns:
                turn()
        decoded_and_prefilled = _decode_and_prefill(server, probe_file) if run.decodes_a_prompt else None
        return Outcome(
            log=server.log.read_text(errors="replace"),
            listening_on=_listening_addresses(server.process.pid),
            tokens=[reply["output_ids"] for reply in replies],
            logprobs=[_values(detail["output_token_ids_logprobs"]) for detail in details],
            long_row_logprobs=[_values(reply["meta_info"]["output_token_ids_logprobs"]) for reply in long_rows],
            accepted_drafts=[detail.get("spec_correct_drafts_histogram") for detail in details],
            draft_outputs=draft_outputs,
            first_layer_caches=caches,
            graph_kernels=[[event.name for event in replay] for replay in replays],
            graph_streams=[len({event.stream for event in replay}) for replay in replays],
            second_turn=second_turns[0],
            kernels_outside_graphs=[events[0].name for events in launches if len(events) == 1],
            decoded_and_prefilled=decoded_and_prefilled,
        )


def first_layer_caches(server, probe_file):
    """Call after a flush. One request runs alone, so that every server's GEMMs have the same shapes and roundings."""
    server.generate([PROMPTS[0][: COMPARED_TOKENS - 32]], [40])
    return _flush(server, probe_file)["caches"]


def _values(steps):
    return torch.tensor([[entry[0] for entry in step] for step in steps])


def _prefill(server, prompt, scored):
    """The distributions from which each of `scored` follows, in one request. SGLang gives its first token none."""
    options = _LOGPROBS | {"logprob_start_len": len(prompt) - 1}
    detail = server.generate([prompt + scored], [1], **options)[0]["meta_info"]
    return Prefill(_values(detail["input_token_ids_logprobs"][-len(scored) :]), detail["cached_tokens"])


def _decode_and_prefill(server, probe_file):
    (reply,) = server.generate([GROWING_PROMPT], [GROWTH], **_LOGPROBS)
    _flush(server, probe_file)
    decoded = _values(reply["meta_info"]["output_token_ids_logprobs"])
    return decoded, _prefill(server, GROWING_PROMPT, reply["output_ids"])


def _flush(server, probe_file):
    server.post("/flush_cache?timeout=30")
    return torch.load(probe_file)


def _listening_addresses(pid):
    import psutil  # SGLang's dependency, which machines that skip these tests lack.

    launcher = psutil.Process(pid)
    return {
        connection.laddr.ip
        for process in [launcher, *launcher.children(recursive=True)]
        for connection in process.net_connections("tcp")
        if connection.status == psutil.CONN_LISTEN
    }
