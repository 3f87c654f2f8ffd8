"""A server that loads and compiles models while it answers requests.

    python serving_pool.py           # distilgpt2; needs transformers
    python serving_pool.py --tiny    # a random model of the same kind; downloads nothing

It starts with one eager model. The first request for another variant loads it, and compiles it
again for each new length, while the pool's other threads go on answering. Exit status 0 means that
every response matched the one worked out beforehand in a single thread.
"""

import argparse
import random
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from transformers import AutoModel, GPT2Config, logging

# Each variant's dtype, and whether it is compiled.
VARIANTS = {
    "eager": (torch.float32, False),
    "compiled": (torch.float32, True),
    "bfloat16": (torch.bfloat16, False),
    "float64": (torch.float64, True),
}


class Server:
    def __init__(self, name, backend):
        self.name, self.backend, self.models = name, backend, {}
        self.loading = {variant: threading.Lock() for variant in VARIANTS}
        self.model("eager")

    def model(self, variant):
        with self.loading[variant]:  # so that each is loaded once
            if variant not in self.models:
                dtype, compiled = VARIANTS[variant]
                model = AutoModel.from_pretrained(self.name, dtype=dtype).eval()
                if compiled and self.backend:
                    model = torch.compile(model, backend=self.backend, dynamic=False)
                self.models[variant] = model
            return self.models[variant]

    @torch.no_grad()
    def answer(self, variant, tokens):
        output = self.model(variant)(tokens, output_hidden_states=True, use_cache=False)
        return torch.stack(output.hidden_states)


def serve(name, backend, count):
    rng, requests = random.Random(0), []
    for number in range(count):
        length = rng.choice([8, 12, 16][: 1 + 3 * number // count])
        variant = rng.choice(list(VARIANTS)[: 2 + 3 * number // count])
        requests.append((variant, torch.randint(500, (1, length))))
    reference = Server(name, backend=None)
    expected = [reference.answer(*request) for request in requests]
    del reference

    server = Server(name, backend)
    with ThreadPoolExecutor(6) as pool:
        responses = [pool.submit(server.answer, *request) for request in requests]
    failures = 0
    for (variant, _), response, wanted in zip(requests, responses, expected, strict=True):
        try:
            torch.testing.assert_close(response.result(), wanted, rtol=1e-3, atol=1e-3)
        except Exception as error:
            failures += 1
            print(f"{variant} request failed: {str(error).splitlines()[0]}", file=sys.stderr)
    print(f"{len(requests) - failures} of {len(requests)} responses are right")
    return int(bool(failures))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tiny", action="store_true", help="a random model")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--backend", default="aot_eager")
    parser.add_argument("--requests", type=int, default=120)
    args = parser.parse_args()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        if args.tiny:
            config = GPT2Config(n_layer=2, n_head=2, n_embd=32)
            AutoModel.from_config(config).save_pretrained(folder)
        return serve(folder if args.tiny else args.model, args.backend, args.requests)


if __name__ == "__main__":
    sys.exit(main())
