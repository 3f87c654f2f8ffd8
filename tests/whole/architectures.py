"""Builds every architecture that transformers offers, tiny and in bfloat16, on stock and patched.

    python tests/whole/architectures.py [--every N]

Beside any other thread, the default dtype of a library's construction of a model is imitated. So
each model is built beside an idle thread, and every tensor's dtype and values must be stock's.
"""

import argparse
import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

MOST_NUMBERS = 4_000_000  # a model that stays larger is built with no values, on the meta device
# Sizes are cut down by their names. A count of layers is cut last, since lists often depend on it.
SIZES = {
    r"(^|_)(vocab_size|vocab_size_\w+)$": 128,
    r"^(\w*hidden_size|d_model|n_embd|embed_dim|dim|embedding_size|projection_dim)$": 64,
    r"(intermediate_size|ffn_dim|d_ff|ffn_hidden_size|n_inner|mlp_dim)": 32,
    r"(attention_heads|key_value_heads|^num_heads|^n_heads?)$": 2,
    r"^(head_dim|d_kv)$": 32,
    r"(_experts|^max_position_embeddings)$": 16,
}
LAYERS = {r"(hidden_layers|coder_layers|^num_layers|^n_layers?|^depth)$": 2}


def shrink(config, sizes):
    for name, value in list(vars(config).items()):
        if hasattr(value, "to_dict") and hasattr(value, "model_type"):
            shrink(value, sizes)
        elif type(value) is int:
            limits = [limit for pattern, limit in sizes.items() if re.search(pattern, name)]
            limits += [1] * bool(sizes and name.endswith("token_id"))
            vars(config)[name] = min([value, *limits])
    return config


def describe(kind):
    import torch
    import transformers

    def build(config):
        torch.manual_seed(0)
        return transformers.AutoModel.from_config(config, dtype=torch.bfloat16)

    for sizes in (SIZES | LAYERS, SIZES, {}):
        with suppress(Exception):
            with torch.device("meta"):
                model = build(shrink(transformers.AutoConfig.for_model(kind), sizes))
            if has_values := sum(p.numel() for p in model.state_dict().values()) <= MOST_NUMBERS:
                model = build(model.config)
            digest = hashlib.md5()
            for module in model.modules():
                held = {**module._parameters, **module._buffers, **vars(module)}
                for name, tensor in held.items():
                    if torch.is_tensor(tensor):
                        digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
                        if not tensor.is_meta:
                            flat = tensor.detach().flatten().contiguous()
                            digest.update(flat.view(torch.uint8).numpy())
            return ["values" if has_values else "dtypes", digest.hexdigest()]
    return ["not built", ""]


def column(every):
    import torch
    import transformers

    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    # Memory that a model leaves uninitialised is then filled with one value.
    torch.use_deterministic_algorithms(True, warn_only=True)
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    kinds = sorted(transformers.models.auto.modeling_auto.MODEL_MAPPING_NAMES)[::every]
    print(json.dumps({kind: describe(kind) for kind in kinds}))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--every", type=int, default=1, help="take every Nth architecture")
    parser.add_argument("--column", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.column:
        return column(args.every)

    def run(disable):
        command = [sys.executable, "-W", "ignore", __file__, "--column", f"--every={args.every}"]
        variables = os.environ | {"FXTL_DISABLE": disable, "HF_HUB_OFFLINE": "1"}
        done = subprocess.run(command, env=variables, stdout=subprocess.PIPE, text=True, check=True)
        return json.loads(done.stdout.splitlines()[-1])

    with ThreadPoolExecutor(2) as pool:
        stock, patched = pool.map(run, ("1", ""))
    differing = [kind for kind in stock if stock[kind] != patched[kind]]
    judged = [found[0] for found in stock.values()]
    print(
        f"{judged.count('values')} compared by values, {judged.count('dtypes')} by dtypes, "
        f"{judged.count('not built')} that stock does not build from a default config; "
        f"{len(differing)} that differ",
        *differing,
    )
    return int(bool(differing))


if __name__ == "__main__":
    sys.exit(main())
