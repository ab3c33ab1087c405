"""`python -m e2e.decode_time`: the GPU time of one decode step in a real server, on stock and on the plugin.

It times the CUDA graphs, not the wall clock: with four layers, the host takes most of a step.
"""

import itertools
import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path

from e2e.server import Server, mtp_flags
from e2e.stand_in import STAND_INS, random_prompt

_CONTEXT = 32768
_BATCHES = (1, 16)
_MTP_STEPS = (0, 3)
# Enough tokens that every request is still running during the timed steps, even if all its drafts are accepted.
_TIMED_STEPS = 12
_NEW_TOKENS = 64
_FLAGS = f"""--kv-cache-dtype fp8_e4m3 --max-running-requests {max(_BATCHES)} --mem-fraction-static 0.95
    --max-total-tokens {(max(_BATCHES) + 1) * _CONTEXT} --chunked-prefill-size 4096 --disable-prefill-cuda-graph
    --cuda-graph-bs-decode {" ".join(map(str, _BATCHES))}""".split()


def step_time_us(server: Server, batch: int, steps: int) -> float:
    """The sum, over the graphs of a step (draft, verify and draft extend with MTP), of each one's median time."""
    prompts = [random_prompt(_CONTEXT, seed) for seed in range(batch)]
    server.generate(prompts, [1] * batch)  # Fills the prefix cache, so that the requests start decoding together.
    replays = server.profile_graphs(lambda: server.generate(prompts, [_NEW_TOKENS] * batch))
    spans = [max(node.start_us + node.duration_us for node in nodes) - nodes[0].start_us for nodes in replays]
    graphs = 3 if steps else 1
    return sum(statistics.median(spans[graph::graphs][:_TIMED_STEPS]) for graph in range(graphs))


def main() -> None:
    logs = Path(tempfile.mkdtemp(prefix="decode-time-"))  # Kept: a server's errors point to its log.
    with ExitStack() as stack:
        models = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for name, stand_in in STAND_INS.items():
            stand_in.write(models / name)
        # They start side by side, and are timed one by one.
        servers = {}
        for name, steps, switch in itertools.product(STAND_INS, _MTP_STEPS, ("--no-dsa-plugin", "--dsa-plugin")):
            server = Server(models / name, logs / f"{name}-{steps}{switch}.log", [*_FLAGS, *mtp_flags(steps), switch])
            servers[name, steps, switch] = stack.push(server)
        for server in servers.values():
            server.wait_until_ready()

        print("model     MTP steps  batch  stock us  plugin us  ratio")
        for name, steps, batch in itertools.product(STAND_INS, _MTP_STEPS, _BATCHES):
            stock = step_time_us(servers[name, steps, "--no-dsa-plugin"], batch, steps)
            plugin = step_time_us(servers[name, steps, "--dsa-plugin"], batch, steps)
            print(f"{name:9} {steps:9} {batch:6} {stock:9.0f} {plugin:10.0f} {stock / plugin:6.2f}", flush=True)


if __name__ == "__main__":
    main()
