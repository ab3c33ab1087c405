"""Selection shared among ranks, against the same selection on one."""

import functools
import re
from unittest import mock

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from inputs import indexer
from sglang_plugin.processes import over_gloo
from test_ragged import Prefill
from torch._subclasses.fake_tensor import FakeTensorMode

import dsa_plugin
from dsa_plugin.selection import sharding
from dsa_plugin.selection.sharding import Sharding
from e2e import shard_time

K = 16
HEADS = 4
MEANINGS = ["slots", "positions", "offsets"]
# Eight shares cut the first and the last request, and one holds rows of all three.
NEW_TOKENS = [700, 1, 1347]


def select(library, inputs, meaning="slots", k=K, **options):
    """`library` is `dsa_plugin` or a `Sharding`."""
    q, _, weights, context_lens, _ = inputs
    if "query_starts" not in options:
        options["schedule"] = library.paged_mqa_schedule(context_lens, q.shape[1], heads=q.shape[2], **options)
    if meaning == "offsets":
        options["offsets"] = 1000 * torch.arange(len(weights), dtype=torch.int32, device=q.device)
    out = weights.new_full((len(weights), k), -7, dtype=torch.int32)
    library.select_tokens(*inputs, k, returns="slots" if meaning == "slots" else "positions", out=out, **options)
    return out


def decode(lengths, next_n=1, device="cpu", heads=HEADS):
    return functools.partial(select, inputs=indexer(lengths, device, next_n, heads))


def prefill(cached, new, padding=0, device="cpu", heads=HEADS, **formats):
    batch = Prefill(cached, new, device, padding, heads=heads, **formats)
    return functools.partial(select, inputs=batch.inputs, query_starts=batch.query_starts, **batch.options)


def in_turn(case, ranks):
    """The ranks run one after another, so only the last gathers every share. Returns its picks, and the shares."""
    shares = []

    def gather(out, share):
        shares.append(share)
        if len(shares) == ranks:
            out.copy_(torch.cat(shares))

    picks = [case(Sharding(rank, ranks, gather)) for rank in range(ranks)]
    assert len(shares) in (0, ranks), "a gather that some ranks skip would hang"
    return picks[-1], shares


@given(
    ranks=st.integers(2, 9),
    lengths=st.lists(st.integers(0, 150), min_size=1, max_size=40),
    next_n=st.integers(1, 6),
    meaning=st.sampled_from(MEANINGS),
)
@example(ranks=8, lengths=[140, 0, 3, 64, 65], next_n=4, meaning="offsets")
def test_any_decode_batch(ranks, lengths, next_n, meaning):
    torch.manual_seed(0)
    case = functools.partial(decode(lengths, next_n), meaning=meaning)
    assert torch.equal(in_turn(case, ranks)[0], case(dsa_plugin))


@given(
    ranks=st.integers(2, 9),
    requests=st.lists(st.tuples(st.integers(0, 100), st.integers(0, 30)), min_size=1, max_size=6),
    padding=st.integers(1, 20),
    meaning=st.sampled_from(MEANINGS),
)
def test_any_prefill_batch(ranks, requests, padding, meaning):
    torch.manual_seed(0)
    case = functools.partial(prefill(*zip(*requests, strict=True), padding), meaning=meaning)
    with mock.patch.object(sharding, "MIN_ROWS_SPARED", 0):
        picks, shares = in_turn(case, ranks)
    assert shares
    assert torch.equal(picks, case(dsa_plugin))


@pytest.mark.parametrize(
    ("ranks", "requests", "next_n", "rows_of_a_share"),
    [
        (2, 31, 1, None),
        (2, 32, 1, 16),
        (8, 18, 1, None),
        (8, 19, 1, 3),
        (8, 4, 4, None),
        (8, 5, 4, 4),
        (8, 1, 64, None),
    ],
)
def test_rows_are_shared_only_if_that_spares_each_rank_sixteen(ranks, requests, next_n, rows_of_a_share):
    _, shares = in_turn(decode([70] * requests, next_n), ranks)
    assert [len(share) for share in shares] == ([rows_of_a_share] * ranks if rows_of_a_share else [])


@pytest.mark.parametrize(
    "case", [lambda: decode([70] * 9, 4), lambda: prefill([70, 0], [30, 7])], ids=["paged", "ragged"]
)
def test_nothing_is_read_on_the_host(case):
    """Fake tensors have shapes and no values."""
    case, gather = case(), mock.Mock()
    with FakeTensorMode() as mode:
        fakes = torch.utils._pytree.tree_map_only(torch.Tensor, mode.from_tensor, case.keywords)
        picks = case(Sharding(1, 4, gather), **fakes)
    gather.assert_called_once()
    assert picks.shape == (len(fakes["inputs"][2]), K)


def test_ranks_whose_inputs_differ_take_each_rows_picks_from_its_owner():
    cases = [decode([100] * 32) for _ in range(2)]
    first, second = (case(dsa_plugin) for case in cases)
    picks, _ = in_turn(lambda library: cases[library.rank](library), 2)
    assert not torch.equal(first, second)
    assert torch.equal(picks, torch.cat([first[:16], second[16:]]))


@pytest.fixture(scope="module")
def cases():
    """Each with its picks on one rank."""
    torch.manual_seed(0)
    lengths = torch.randint(200, (40,)).tolist()
    batches = {
        "decode that divides": decode(lengths),
        "decode that does not divide, with padded requests": decode([*lengths[:33], 0, 1]),
        "verify that leaves some of eight ranks no request": decode(lengths[:9], 4),
        "too few rows to share": decode(lengths[:3]),
        "idle": decode([1] * 32),
        "prefill with padded rows": prefill([90, 0, 55, 9], [11, 1, 0, 27], 4, index_format="mxfp4"),
    }
    cases = {f"{name}: {m}": functools.partial(case, meaning=m) for name, case in batches.items() for m in MEANINGS}
    cases["concurrent prefills"] = prefill([600, 0, 90], NEW_TOKENS)
    return {name: (case, case(dsa_plugin)) for name, case in cases.items()}


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_processes_over_gloo(cases, ranks, tmp_path):
    def work(rank):
        gather = mock.Mock(side_effect=torch.distributed.all_gather_into_tensor)
        library = Sharding(rank, ranks, gather)
        wrong = [name for name, (case, expected) in cases.items() if not torch.equal(case(library), expected)]
        return wrong, gather.call_count

    gathers = sum(not name.startswith("too few") for name in cases)
    assert over_gloo(ranks, work, tmp_path) == [([], gathers)] * ranks


@pytest.mark.parametrize("index_format", ["fp8", "mxfp4"])
def test_eight_slices_of_concurrent_prefills_at_full_size(gpu_backend, index_format):
    case = prefill([60_000, 0, 9_000], NEW_TOKENS, device="cuda", heads=64, index_format=index_format)
    case = functools.partial(case, k=2048, backend=gpu_backend)
    picks, shares = in_turn(case, 8)
    assert len(shares) == 8
    assert torch.equal(picks, case(dsa_plugin))


@pytest.mark.parametrize(("requests", "next_n"), [(35, 1), (9, 4)])
def test_eight_slices_of_a_decode_batch_on_the_kernels(gpu_backend, requests, next_n):
    case = decode(torch.randint(60_000, (requests,)).tolist(), next_n, "cuda", 64)
    case = functools.partial(case, k=2048, backend=gpu_backend)
    picks, shares = in_turn(case, 8)
    assert len(shares) == 8
    assert torch.equal(picks, case(dsa_plugin))


def test_the_assumed_gather_moves_seven_whole_shares():
    assert shard_time.gather_us(rows=20, latency_us=10, gigabytes_per_second=1) == 10 + 7 * 3 * 8192 / 1000


@pytest.mark.gpu
def test_the_projection_has_a_row_for_each_case(capsys):
    shard_time.main()
    assert len(re.findall(r"^\S+/n\d+/\S+( +\d+\.\d+){4}x$", capsys.readouterr().out, re.MULTILINE)) == 16
