"""`/generate` for the soak: the stand-in's text, over a toy account of the two cache tiers and of the pool's size.

`--fault` names, separated by commas, what goes wrong in the server with the plugin.
"""

import itertools
import json
import math
import os
import threading
import time
from pathlib import Path

PREFIX_KEY_TOKENS = 64


class Generation:
    def __init__(self, options):
        self.faults = (options.fault or "").split(",") if options.dsa_plugin else []
        self.options, self.lock, self.aborted = options, threading.Lock(), set()
        self.running, self.tiers, self.leaked, self.flushes = {}, {}, [], 0

    def flush(self):
        self.tiers.clear()
        self.flushes += 1
        if "host-leak" in self.faults:
            self.leaked.append(b"x" * 24 * 2**20)
        kernels = ["CuTe logits", "Triton writer"] + ["Triton late"] * ("compile" in self.faults and self.flushes > 1)
        state = {"gpu_bytes": 2**30 + ("gpu-leak" in self.faults) * self.flushes * 2**21, "kernels": kernels}
        if file := os.environ.get("SOAK_PROBE_FILE"):
            Path(file).write_text(json.dumps(state))

    def chunks(self, body):
        self.fail_on_purpose()
        for _ in range(20):
            yield {"meta_info": {"finish_reason": None}}
        while body["rid"] not in self.aborted:
            time.sleep(0.01)
        yield {"meta_info": {"finish_reason": {"type": "abort", "status_code": None}}}

    def complete(self, body):
        if "rid" not in body:
            pairs = zip(body["input_ids"], body["sampling_params"], strict=True)
            return [self.answer(body, prompt, sampling["max_new_tokens"], {}) for prompt, sampling in pairs]
        self.fail_on_purpose()
        prompt, new_tokens = body["input_ids"], body["sampling_params"]["max_new_tokens"]
        return self.answer(body, prompt, new_tokens, self.schedule(body["rid"], prompt, new_tokens))

    def fail_on_purpose(self):
        if "die" in self.faults:
            print("torch.AcceleratorError: an illegal memory access", flush=True)
            os._exit(4)
        if "stall" in self.faults:
            print("hanging", flush=True)
            time.sleep(60)

    def schedule(self, rid, prompt, new_tokens):
        key = tuple(prompt[:PREFIX_KEY_TOKENS])
        with self.lock:
            tier = self.tiers.get(key)
            self.running[rid] = len(prompt) + new_tokens
            retracted = sum(self.running.values()) > self.options.max_total_tokens
            if retracted:
                self.tiers = {} if "no-host" in self.faults else dict.fromkeys(self.tiers, "host")
            self.tiers[key] = "device"
        time.sleep(new_tokens / 2000)
        with self.lock:
            del self.running[rid]
        return {"num_retractions": int(retracted), "cached_tokens_details": tier and {tier: PREFIX_KEY_TOKENS}}

    def answer(self, body, prompt, new_tokens, details):
        gain = 1231 if "tokens" in self.faults else 1229
        steps = itertools.accumulate(
            range(new_tokens), lambda token, _: (gain * token + 351) % 4096, initial=prompt[-1]
        )
        tokens = list(steps)[1:]
        error = 0.5 if "retraction" in self.faults and details["num_retractions"] else 0.01 * self.options.dsa_plugin
        logprobs = [[[math.sin(token) + error, body["token_ids_logprob"][0], None]] for token in tokens]
        details |= {"output_token_ids_logprobs": logprobs, "finish_reason": {"type": "length"}}
        return {"output_ids": tokens, "meta_info": details}
