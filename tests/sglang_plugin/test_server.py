"""Real SGLang servers on a Hopper GPU: the plugin against stock. `pytest -rP` shows the measured differences."""

import importlib.util
import os
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from server_probe import DRAFT_PHASES
from server_runs import FIRST_TURN, GROWTH, LONG_GROWTH, NEW_TOKENS, PROMPTS, Run, install_probe, serve

from dsa_plugin.formats.index_cache import token_bytes
from e2e.stand_in import continuation, misleads_draft

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(importlib.util.find_spec("sglang") is None, reason="needs SGLang"),
]

# A root mean square difference from the baseline, for each request. docs/serving.md has the measured ones.
DRAFT_TOLERANCE = 0.11

PLUGIN_RUNS = [
    Run("deepseek", "plugin"),
    Run("deepseek", "plugin", graphs=False),
    Run("deepseek", "plugin", steps=5),
    Run("deepseek", "plugin", steps=5, graphs=False),
    Run("deepseek", "deep_gemm", steps=5),
    Run("deepseek", "plugin", steps=3, kv="bfloat16"),
    Run("deepseek", "plugin", fp8_weights=True),
    Run("glm", "cute_logits"),
    Run("glm", "plugin", graphs=False),
    Run("glm", "plugin", stock_fusion=False),
    Run("glm", "plugin", steps=3),
    Run("glm", "plugin", steps=3, graphs=False),
    Run("glm", "plugin", steps=5, kv="bfloat16"),
]
GRAPH_RUNS = [run for run in PLUGIN_RUNS if run.graphs]
MTP_RUNS = [run for run in PLUGIN_RUNS if run.steps]
FORMAT_RUNS = [
    replace(run, index_format=index_format)
    for index_format in ("mxfp4", "split8")
    for run in (Run("deepseek", "plugin"), Run("glm", "plugin", steps=3), Run("glm", "triton", steps=3))
]
SPLIT8_RUNS = [run for run in FORMAT_RUNS if run.index_format == "split8"]
OPT_IN_RUNS = [*FORMAT_RUNS, Run("deepseek", "triton", steps=5), Run("glm", "triton", steps=5, kv="bfloat16")]
WRONG_RUNS = [Run("deepseek", "wrong_picks", steps=5), Run("glm", "wrong_picks", steps=3)]
SHADOW_RUN = Run("glm", "shadow", steps=3, graphs=False)
STOCK_MTP_RUNS = [*(run.baseline for run in WRONG_RUNS), Run("deepseek", "stock", steps=3, fp8_weights=True)]

OUR_KERNELS = {"logits": "dsa_paged_logits", "top-k": "dsa_topk", "attention": "dsa_sparse_mla"}
STOCK_KERNELS = {
    "logits": r"sm90_fp8_paged_mqa_logits",
    "top-k": r"\btopk_\w*(cluster|main)_kernel",
    "attention": r"flash_fwd",
}
STOCK_PREFILL_KERNELS = {
    "logits": r"fp8_mqa_logits",
    "top-k": r"\btopk_(packed|ragged|transform)",
    "attention": r"flash_fwd|sparse_attn_fwd",
}
OUR_WRITERS = {"index": "dsa_prepare_index", "KV": "dsa_store_fp8_kv"}
STOCK_FP8_QUANTIZERS = "fused_store_indexer|_act_quant"
STOCK_WRITERS = {"index": f"fast_hadamard|{STOCK_FP8_QUANTIZERS}", "KV": "_quantize_k_cache"}


def each(runs):
    return pytest.mark.parametrize("run", runs, ids=str)


@pytest.fixture(scope="module")
def outcome_of(request, tmp_path_factory):
    """Starts the servers of the selected tests side by side. One that fails takes only its own tests with it."""
    folder = tmp_path_factory.mktemp("servers")
    install_probe(folder)
    selected = [item.callspec.params["run"] for item in request.session.items if item.module is request.module]
    runs = dict.fromkeys(needed for run in selected for needed in (run.baseline, run))
    runs |= dict.fromkeys(replace(run, steps=0) for run in selected if run.kernels == "stock")
    for checkpoint, run in {run.checkpoint: run for run in runs}.items():
        run.stand_in.write(folder / checkpoint)
    with ThreadPoolExecutor(os.cpu_count() * 3 // 2) as pool:
        futures = {run: pool.submit(serve, run, folder) for run in runs}
    return lambda run: futures[run].result()


def rms(difference):
    return difference.square().mean().sqrt().item()


def logprob_differences(outcome_of, run, baseline=None):
    pairs = zip(outcome_of(run).logprobs, outcome_of(baseline or run.baseline).logprobs, strict=True)
    differences = [rms(ours - theirs) for ours, theirs in pairs]
    print(f"{run} log-probabilities:", *(f"{difference:.3f}" for difference in differences))
    return torch.tensor(differences)


def draft_differences(outcome_of, run, phase):
    ours, theirs = (outcome_of(server).draft_outputs[DRAFT_PHASES.index(phase)] for server in (run, run.baseline))
    differences = []
    for prompt, new_tokens in zip(PROMPTS, NEW_TOKENS, strict=True):
        # The overlap scheduler may or may not run one more round after a request's last.
        positions = torch.arange(len(prompt), len(prompt) + new_tokens - 2 * (run.steps + 1))
        recorded = theirs[positions].any(1)
        assert recorded.sum() >= len(positions) / 3
        assert torch.equal(ours[positions].any(1), recorded)
        differences.append(rms((ours - theirs)[positions[recorded]]))
    print(f"{run} {phase}:", *(f"{difference:.3f}" for difference in differences))
    return torch.tensor(differences)


def expected_rounds(prompt, new_tokens, steps):
    """The position of each verify round's first token, and how many drafts it accepts."""
    tokens, generated = continuation(prompt, new_tokens + steps), 1
    while generated < new_tokens:
        inputs = tokens[generated - 1 :][:steps]
        accepted = next((step for step, token in enumerate(inputs) if misleads_draft(token)), steps)
        yield len(prompt) + generated - 1, accepted
        generated += accepted + 1


def our_writers(run):
    wanted = {"index": run.model == "deepseek" or not run.stock_fusion, "KV": run.kv == "fp8_e4m3"}
    return {writer for writer, ours in wanted.items() if ours}


def second_turn_difference(outcome_of, run):
    difference = rms(outcome_of(run).second_turn.logprobs - outcome_of(run.baseline).second_turn.logprobs)
    print(f"{run} second turn: {difference:.3f}")
    return difference


def our_prefill_stages(run):
    return {"attention"} if run.kernels == "deep_gemm" else set(OUR_KERNELS)


def graph_phase(kernels):
    """Each run of the MTP layer starts with one `eh_norm` kernel."""
    return {0: "target", 1: "draft extend"}.get(sum("eh_norm" in name for name in kernels), "draft decode")


def stages_in(kernels, patterns):
    return {stage for stage, pattern in patterns.items() if any(re.search(pattern, name) for name in kernels)}


@each(PLUGIN_RUNS)
def test_start_up_line(outcome_of, run):
    logits = "deep_gemm" if run.kernels == "deep_gemm" else "cute_dsl"
    (line,) = re.findall(r"dsa-plugin: .*", outcome_of(run).log)
    assert f"logits={logits}, top-k=cute_dsl, attention=cute_dsl;" in line
    assert set(re.findall(r"(\w+) writer=triton", line)) == our_writers(run)
    prefill = line.partition("projections=overlapped; prefill: ")[2]
    assert set(re.findall(r"([\w-]+)=cute_dsl", prefill)) == our_prefill_stages(run)
    assert ("dsa-plugin: " in outcome_of(run.baseline).log) == (run.baseline.kernels == "reference")


@each(OPT_IN_RUNS)
def test_opt_in_kernels_pass_their_check_and_run_in_the_graphs(outcome_of, run):
    backend = "triton" if run.kernels == "triton" else "cute_dsl"
    (line,) = re.findall(r"dsa-plugin: .*", outcome_of(run).log)
    assert f"logits={backend}, top-k={backend}, attention={backend};" in line
    keys = f"; index format={run.index_format}" if run in FORMAT_RUNS else ""
    assert line.endswith(f"prefill: logits={backend}, top-k={backend}, attention={backend}{keys}")
    kernels = [name for replay in outcome_of(run).graph_kernels for name in replay]
    assert (stages_in(kernels, OUR_KERNELS), stages_in(kernels, STOCK_KERNELS)) == (set(OUR_KERNELS), set())


@each(FORMAT_RUNS)
def test_opt_in_keys_hold_the_references_bytes(outcome_of, run):
    """The reference's split8 keys go through stock's RoPE and Hadamard kernels, and are quantized in torch."""
    index, baseline = (outcome_of(server).first_layer_caches[0] for server in (run, run.baseline))
    assert index.shape[1] == 64 * token_bytes(run.index_format)
    assert index.any(1).all()
    assert torch.equal(index, baseline)


@each(SPLIT8_RUNS)
def test_split8_takes_the_index_writer_in_decode_and_in_prefill(outcome_of, run):
    in_graphs = [name for replay in outcome_of(run).graph_kernels for name in replay]
    for kernels in (in_graphs, outcome_of(run).kernels_outside_graphs):
        assert stages_in(kernels, {"ours": OUR_WRITERS["index"], "FP8": STOCK_FP8_QUANTIZERS}) == {"ours"}


@each([run for run in SPLIT8_RUNS if run.decodes_a_long_row])
def test_a_row_that_takes_two_passes_agrees(outcome_of, run):
    (ours,), (theirs,) = (outcome_of(server).long_row_logprobs for server in (run, run.baseline))
    difference = rms(ours - theirs)
    print(f"{run} long row: {difference:.3f}")
    assert len(ours) == LONG_GROWTH
    assert difference < run.stand_in.logprob_tolerance


@each(PLUGIN_RUNS + OPT_IN_RUNS)
def test_logprobs_agree(outcome_of, run):
    expected = [continuation(*request) for request in zip(PROMPTS, NEW_TOKENS, strict=True)]
    assert outcome_of(run).tokens == outcome_of(run.baseline).tokens == expected
    assert (logprob_differences(outcome_of, run) < run.stand_in.logprob_tolerance).all()


@each(GRAPH_RUNS)
def test_the_first_layers_caches_hold_stocks_bytes(outcome_of, run):
    """Later layers' inputs depend on attention's roundings."""
    index, kv = outcome_of(run).first_layer_caches
    stock_index, stock_kv = outcome_of(run.baseline).first_layer_caches
    assert stock_kv.any(2).all()
    assert torch.equal(index, stock_index)
    assert torch.equal(kv, stock_kv)


@each(STOCK_MTP_RUNS)
def test_stock_agrees_with_itself(outcome_of, run):
    """The noise that the tolerance must admit: rounding moves a few picks across the top-k cutoff."""
    assert (logprob_differences(outcome_of, run, replace(run, steps=0)) < run.stand_in.logprob_tolerance).all()


@each(MTP_RUNS + [run for run in OPT_IN_RUNS if run.steps])
@pytest.mark.parametrize("phase", DRAFT_PHASES)
def test_draft_outputs_agree(outcome_of, run, phase):
    assert (draft_differences(outcome_of, run, phase) < DRAFT_TOLERANCE).all()


@each(WRONG_RUNS)
def test_wrong_picks_exceed_the_tolerances(outcome_of, run):
    assert outcome_of(run).tokens == outcome_of(run.baseline).tokens
    # A request that has little more than top-k tokens picks nearly all of them anyway.
    long = torch.tensor([len(prompt) > 3000 for prompt in PROMPTS])
    logprobs = logprob_differences(outcome_of, run)
    drafts = torch.stack([draft_differences(outcome_of, run, phase) for phase in DRAFT_PHASES])
    assert (logprobs[long] > run.stand_in.logprob_tolerance).all()
    assert (drafts[:, long] > DRAFT_TOLERANCE).all()
    assert second_turn_difference(outcome_of, run) > run.stand_in.logprob_tolerance


@each(MTP_RUNS)
def test_acceptance_lengths_are_mixed_and_cross_pages(outcome_of, run):
    rounds = [list(expected_rounds(*request, run.steps)) for request in zip(PROMPTS, NEW_TOKENS, strict=True)]
    for measured, expected in zip(outcome_of(run).accepted_drafts, rounds, strict=True):
        assert measured == torch.tensor([accepted for _, accepted in expected]).bincount().tolist()
    every_round = [entry for request in rounds for entry in request]
    assert {accepted for _, accepted in every_round} == set(range(run.steps + 1))
    # A new page starts among the accepted tokens of some rounds, and among the rejected ones of others.
    to_next_page = [(-first % 64, accepted) for first, accepted in every_round]
    assert any(0 < distance <= accepted for distance, accepted in to_next_page)
    assert any(accepted < distance <= run.steps for distance, accepted in to_next_page)


@each(GRAPH_RUNS)
def test_the_graphs_hold_our_kernels(outcome_of, run):
    # A prefill graph's pieces lie between the indexer and attention, and hold neither.
    replays = [kernels for kernels in outcome_of(run).graph_kernels if stages_in(kernels, OUR_KERNELS)]
    assert {graph_phase(kernels) for kernels in replays} == {"target", *(DRAFT_PHASES if run.steps else ())}
    from_stock = {"logits"} if run.kernels == "deep_gemm" else set()
    for kernels in replays:
        reuses_picks = run.model == "glm" and graph_phase(kernels) == "draft decode"
        assert stages_in(kernels, OUR_KERNELS) == ({"attention"} if reuses_picks else set(OUR_KERNELS) - from_stock)
        assert stages_in(kernels, OUR_WRITERS) == our_writers(run) - ({"index"} if reuses_picks else set())
        assert not stages_in(kernels, STOCK_WRITERS)
    for kernels in outcome_of(run).graph_kernels:
        assert stages_in(kernels, STOCK_KERNELS) <= from_stock
    if run.baseline.kernels == "stock":
        stock = [name for kernels in outcome_of(run.baseline).graph_kernels for name in kernels]
        assert (stages_in(stock, STOCK_KERNELS), stages_in(stock, OUR_KERNELS)) == (set(STOCK_KERNELS), set())


@each([run for run in GRAPH_RUNS if run.baseline.kernels == "stock"])
def test_the_graphs_take_no_more_streams_than_stocks(outcome_of, run):
    """Each further one costs GPU memory."""
    assert 2 <= max(outcome_of(run).graph_streams) <= max(outcome_of(run.baseline).graph_streams)


@each(GRAPH_RUNS + OPT_IN_RUNS)
def test_prefill_runs_our_kernels(outcome_of, run):
    kernels, ours = outcome_of(run).kernels_outside_graphs, our_prefill_stages(run)
    assert stages_in(kernels, OUR_KERNELS) == ours
    assert stages_in(kernels, STOCK_PREFILL_KERNELS) == set(OUR_KERNELS) - ours
    if run in GRAPH_RUNS:
        assert stages_in(kernels, OUR_WRITERS) == our_writers(run)
    if run.baseline.kernels == "stock":
        stock = outcome_of(run.baseline).kernels_outside_graphs
        assert (stages_in(stock, STOCK_PREFILL_KERNELS), stages_in(stock, OUR_KERNELS)) == (set(OUR_KERNELS), set())


@each(PLUGIN_RUNS + OPT_IN_RUNS)
def test_a_prefill_after_a_prefix_hit_agrees(outcome_of, run):
    cached = outcome_of(run).second_turn.cached_tokens
    assert cached == len(FIRST_TURN) // 64 * 64
    (in_graph,) = re.findall(rf"Prefill batch.*#cached-token: {cached},.*cuda graph: (\w+)", outcome_of(run).log)
    assert in_graph == str(run.prefill_graph)
    assert second_turn_difference(outcome_of, run) < run.stand_in.logprob_tolerance


@each([run for run in PLUGIN_RUNS + OPT_IN_RUNS if run.decodes_a_prompt])
def test_a_prompt_prefilled_at_once_agrees_with_one_reached_by_decoding(outcome_of, run):
    decoded, prefilled = outcome_of(run).decoded_and_prefilled
    assert (len(decoded), prefilled.cached_tokens) == (GROWTH, 0)
    difference = rms(decoded - prefilled.logprobs)
    print(f"{run} prefilled against decoded: {difference:.3f}")
    assert difference < run.stand_in.logprob_tolerance


@each([SHADOW_RUN])
def test_shadow_mode_finds_the_plugin_close_to_stock(outcome_of, run):
    table = outcome_of(run).log.rpartition("dsa-plugin shadow")[2]
    rows = [line.split() for line in re.findall(r"^ +(?:target|draft) +(?:decode|prefill) .*", table, re.MULTILINE)]
    print(*map(" ".join, rows), sep="\n")
    layers = {"target": range(4), "draft": [0]}
    assert {tuple(row[:3]) for row in rows} == {
        (model, phase, str(layer)) for model in layers for phase in ("decode", "prefill") for layer in layers[model]
    }
    for model, _, layer, selected, overlap, lowest, attended, error, highest in rows:
        if model == "target" and run.stand_in.config["indexer_types"][int(layer)] == "shared":
            assert selected == "0"
        else:
            assert float(overlap) > 0.99
            assert float(lowest) > 0.95
        assert int(attended) > 0
        assert 0 < float(error) < 0.02, "an error of 0 would mean that one kernel ran twice"
        assert float(highest) < 0.05
    assert (logprob_differences(outcome_of, run) < run.stand_in.logprob_tolerance).all()


@each(PLUGIN_RUNS[:1])
def test_the_server_listens_on_loopback_only(outcome_of, run):
    assert outcome_of(run).listening_on == {"127.0.0.1"}
