"""A FastAPI server whose `def` endpoint seeds, tokenizes and samples from one compiled model.

    uvicorn fastapi_server:app     then GET /sample?text=one+two&seed=1&max_length=4
    python fastapi_server.py       starts it on a free local port, and checks its answers

FastAPI runs a `def` endpoint in a pool of threads. The check sends its requests all at once, and
then one by one. Exit status 0 means that the answers are equal. The model and its vocabulary are
tiny and random, so nothing is downloaded. Needs fastapi, uvicorn, httpx and transformers.
"""

import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import torch
import uvicorn
from fastapi import FastAPI
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from transformers import PreTrainedTokenizerFast

WORDS = ["?", "one", "two", "three", "four", "five", "six", "seven"]

words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, unk_token="?"))
words.pre_tokenizer = pre_tokenizers.Whitespace()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="?")
torch.manual_seed(0)
layers = nn.Sequential(nn.Embedding(len(WORDS), 16), nn.Tanh(), nn.Linear(16, len(WORDS)))
# This backend needs no C++ compiler. Leave it out to use Inductor.
model = torch.compile(layers, backend="aot_eager", dynamic=True)
app = FastAPI()


@app.get("/sample")
def sample(text: str, seed: int, max_length: int = 16):
    """For each word of the text, a word that might follow it."""
    torch.manual_seed(seed)
    tokens = tokenizer(text, truncation=True, max_length=max_length, return_tensors="pt")
    with torch.no_grad():
        chances = model(tokens["input_ids"][0]).softmax(-1)
    return [WORDS[number] for number in torch.multinomial(chances, 1).flatten().tolist()]


def main():
    requests = [{"text": " ".join(WORDS), "seed": n, "max_length": 2 + n % 5} for n in range(200)]
    server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=server.run, args=([listener],), daemon=True).start()
        address = "http://{}:{}".format(*listener.getsockname())
        with httpx.Client(base_url=address, timeout=120, trust_env=False) as client:

            def ask(request):
                return client.get("/sample", params=request).raise_for_status().json()

            with ThreadPoolExecutor(16) as pool:
                together = list(pool.map(ask, requests))
            alone = list(map(ask, requests))
    right = sum(first == second for first, second in zip(together, alone, strict=True))
    print(f"{right} of {len(requests)} responses are right")
    return int(together != alone)


if __name__ == "__main__":
    sys.exit(main())
