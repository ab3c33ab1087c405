"""Ranks in processes of their own, over gloo on loopback."""

import contextlib
import datetime
import multiprocessing
import os
import traceback

import torch

PATIENCE = datetime.timedelta(seconds=120)


def over_gloo(ranks, work, folder):
    """What `work(rank)` returns on each rank, or its traceback. `folder` takes the rendezvous file."""

    def serve(rank, pipe):
        # The parent's thread pool does not survive a fork.
        torch.set_num_threads(1)
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        try:
            torch.distributed.init_process_group("gloo", f"file://{folder}/rendezvous", PATIENCE, ranks, rank)
            result = work(rank)
            # A rank that left early could cut off another's last collective.
            torch.distributed.barrier()
        except Exception:
            result = traceback.format_exc()
        pipe.send(result)

    # Forked, since importing torch and SGLang again would take ten times as long as a test.
    context, readers = multiprocessing.get_context("fork"), []
    with contextlib.ExitStack() as cleanup:
        for rank in range(ranks):
            reader, writer = context.Pipe(duplex=False)
            process = context.Process(target=serve, args=(rank, writer))
            process.start()
            writer.close()
            cleanup.callback(process.join)
            cleanup.callback(process.kill)
            readers.append(reader)
        assert all(reader.poll(PATIENCE.seconds) for reader in readers), "a rank hangs"
        return [reader.recv() for reader in readers]
