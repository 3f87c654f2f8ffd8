"""A thread pool serves one Hugging Face model twice over, compiled and eager.

    python serving_pool.py           # distilgpt2; needs transformers
    python serving_pool.py --tiny    # a random model of the same kind; downloads nothing

Requests of new lengths make the compiled model recompile while the others are being answered.
Exit status 0 means that every response matched the one worked out beforehand in a single thread.
"""

import argparse
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import torch
from transformers import AutoModel, GPT2Config


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tiny", action="store_true", help="a random model")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--backend", default="aot_eager")
    parser.add_argument("--requests", type=int, default=120)
    args = parser.parse_args()

    torch.manual_seed(0)
    if args.tiny:
        model = AutoModel.from_config(GPT2Config(n_layer=2, n_head=2, n_embd=32)).eval()
    else:
        model = AutoModel.from_pretrained(args.model).eval()
    models = {"eager": model, "compiled": torch.compile(model, backend=args.backend, dynamic=False)}

    @torch.no_grad()
    def answer(kind, tokens):
        output = models[kind](tokens, output_hidden_states=True, use_cache=False)
        return torch.stack(output.hidden_states)

    rng = random.Random(0)
    requests = []
    for number in range(args.requests):
        length = rng.choice([8, 12, 16][: 1 + 3 * number // args.requests])
        requests.append((rng.choice(list(models)), torch.randint(500, (1, length))))
    expected = [answer("eager", tokens) for _, tokens in requests]

    with ThreadPoolExecutor(6) as pool:
        responses = [pool.submit(answer, *request) for request in requests]
    failures = 0
    for (kind, _), response, wanted in zip(requests, responses, expected, strict=True):
        try:
            torch.testing.assert_close(response.result(), wanted, rtol=1e-3, atol=1e-3)
        except Exception as error:
            failures += 1
            print(f"{kind} request failed: {str(error).splitlines()[0]}", file=sys.stderr)
    print(f"{len(requests) - failures} of {len(requests)} responses are right")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
