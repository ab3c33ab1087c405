"""`python -m e2e.decode_time`: the GPU time of a decode step and of one layer in a real server, stock and plugin.

It times the CUDA graphs, not the wall clock: with four layers, the host takes most of a step. A second table has
the wall time of prefill turns.
"""

import statistics
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from e2e.layer_time import LayerTime, middle_layer_time
from e2e.server import GpuEvent, Server, mtp_flags
from e2e.stand_in import STAND_INS, random_prompt
from e2e.turn_time import NEW_TOKENS, first_token_ms

_CONTEXT = 32768
# The batch sizes for each model and number of MTP steps. Filling the caches is most of the work.
_CASES = {("deepseek", 0): (1, 16, 64), ("deepseek", 3): (1, 16), ("glm", 0): (1, 16), ("glm", 3): (1, 16)}
_STOCK = "--no-dsa-plugin"
_SWITCHES = {"fp8": "--dsa-plugin", "split8": "--dsa-plugin-index-format=split8"}
# Each is compared with stock. With MTP, split8 takes one pass over the same bytes as FP8.
_PLUGINS = [*((*case, "fp8") for case in _CASES), ("deepseek", 0, "split8")]
TIMED_STEPS = 12
_COLUMNS = ("step", *LayerTime._fields)
# Servers start and stop their profilers side by side, but only one decodes at a time.
_GPU = threading.Lock()
# A model, its MTP steps and a switch.
_Key = tuple[str, int, str]


def server_flags(batches: tuple[int, ...], steps: int) -> list[str]:
    flags = f"""--kv-cache-dtype fp8_e4m3 --max-running-requests {max(batches)} --mem-fraction-static 0.95
        --max-total-tokens {(max(batches) + 1) * _CONTEXT} --chunked-prefill-size 4096 --disable-prefill-cuda-graph
        --cuda-graph-bs-decode {" ".join(map(str, batches))}"""
    return flags.split() + mtp_flags(steps)


def fill_prefix_cache(server: Server, prompts: list[list[int]]) -> None:
    """So that the requests start decoding together."""
    server.wait_until_ready()
    server.generate(prompts, [1] * len(prompts))


def profile_decode(
    server: Server, prompts: list[list[int]], steps: int, keep_as: Path | None = None
) -> list[list[GpuEvent]]:
    def decode() -> None:
        with _GPU:
            # Every request is still running during the timed steps, even if all its drafts are accepted.
            server.generate(prompts, [(TIMED_STEPS + 2) * (steps + 1)] * len(prompts))

    return server.profile_graphs(decode, keep_as)


def profile_steps(server: Server, prompts: list[list[int]], steps: int) -> list[list[list[GpuEvent]]]:
    """The replays of each graph of a step: decode, or with MTP draft, verify and draft extend."""
    replays = profile_decode(server, prompts, steps)
    graphs = 3 if steps else 1
    return [replays[graph::graphs][:TIMED_STEPS] for graph in range(graphs)]


def span_us(nodes: list[GpuEvent]) -> float:
    return max(node.end_us for node in nodes) - nodes[0].start_us


def median_times(graphs: list[list[list[GpuEvent]]]) -> list[float]:
    """`_COLUMNS`, in microseconds. The layer is the target model's."""
    step = sum(statistics.median(map(span_us, replays)) for replays in graphs)
    layers = map(middle_layer_time, graphs[len(graphs) // 2])
    return [step, *map(statistics.median, zip(*layers, strict=True))]


def measure(folder: Path) -> tuple[dict[_Key, dict[int, list[float]]], dict[_Key, list[float]]]:
    """Each server's decode times at each batch size, and without MTP its turns' times. Logs go to `folder`."""
    keys = [*((*case, _STOCK) for case in _CASES), *((name, steps, _SWITCHES[one]) for name, steps, one in _PLUGINS)]
    with ThreadPoolExecutor(len(keys)) as pool, ExitStack() as stack:
        models = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        list(pool.map(lambda name: STAND_INS[name].write(models / name), STAND_INS))
        servers = []
        for name, steps, switch in keys:
            flags = [*server_flags(_CASES[name, steps], steps), switch]
            servers.append(stack.push(Server(models / name, folder / f"{name}-{steps}{switch}.log", flags)))
        prompts = [random_prompt(_CONTEXT, seed) for seed in range(max(map(max, _CASES.values())))]
        list(pool.map(fill_prefix_cache, servers, [prompts[: max(_CASES[key[:2]])] for key in keys]))

        def times(server: Server, key: _Key) -> dict[int, list[float]]:
            return {batch: median_times(profile_steps(server, prompts[:batch], key[1])) for batch in _CASES[key[:2]]}

        decode = dict(zip(keys, pool.map(times, servers, keys), strict=True))
        plain = {key: server for key, server in zip(keys, servers, strict=True) if not key[1]}
        return decode, {key: [first_token_ms(plain[key], prompts[0], new) for new in NEW_TOKENS] for key in plain}


def _cells(stock: list[float], plugin: list[float]) -> list[str]:
    return [f"{theirs:.1f} / {ours:.1f}".rjust(17) for theirs, ours in zip(stock, plugin, strict=True)]


def main() -> None:
    times, turns = measure(Path(tempfile.mkdtemp(prefix="decode-time-")))  # Kept: a server's errors point to its log.
    print("Microseconds, as stock / plugin")
    print("model     MTP keys    batch", *(f"{column:>17}" for column in _COLUMNS))
    for name, steps, index_format in _PLUGINS:
        stock, plugin = times[name, steps, _STOCK], times[name, steps, _SWITCHES[index_format]]
        for batch in stock:
            print(f"{name:9} {steps:3} {index_format:6} {batch:6}", *_cells(stock[batch], plugin[batch]))
    print(f"Milliseconds to the first token after {_CONTEXT} cached ones, by new tokens")
    print("model     keys  ", *(f"{new:17}" for new in NEW_TOKENS))
    for name, steps, index_format in _PLUGINS:
        if not steps:
            stock_turns, plugin_turns = turns[name, 0, _STOCK], turns[name, 0, _SWITCHES[index_format]]
            print(f"{name:9} {index_format:6}", *_cells(stock_turns, plugin_turns))


if __name__ == "__main__":
    main()
