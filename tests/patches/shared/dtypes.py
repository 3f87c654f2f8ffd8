"""Expressions whose results depend on the default dtype."""

import numpy
import torch
from torch import nn

from fxtl_autopatch._races.harness import Worker

EXPRESSIONS = """
torch.empty(2).zero_(); torch.zeros(2); torch.ones(2, dtype=torch.float32); torch.eye(2)
torch.rand(2, generator=seeded()); torch.randn(2, generator=seeded())
torch.normal(0.0, 1.0, (2,), generator=seeded()); torch.linspace(0, 1, 7); torch.hann_window(5)
torch.tensor([0.1]); torch.tensor([1]); torch.tensor([[1, 0.1]]); torch.as_tensor(0.1)
torch.tensor(numpy.ones(2, "float32")); torch.tensor([torch.ones((), dtype=torch.float32)])
torch.full((2,), 0.1); torch.full((2,), 1); torch.arange(0, 1, 0.3); torch.arange(3)
whole / 7; 7 / whole; whole * 0.1; 0.1 - whole; whole // 2; whole + whole; 1.5 ** torch.arange(3)
whole.sqrt(); torch.log(whole); whole.float(); whole.to(torch.float32); whole.clamp(max=1000.5)
torch.where(whole > 1000, 0.1, 0.2); torch.where(whole > 1000, whole, 0); whole.float() * 0.1
torch.Tensor(2, 3).zero_(); torch.Tensor([0.1]); torch.Tensor(); torch.FloatTensor([0.1])
nn.LayerNorm(2).weight; nn.BatchNorm1d(2).running_var
torch.zeros(1, dtype=torch.get_default_dtype())
torch.zeros(1).to(torch.empty(1, device="meta").dtype); in_helper(lambda: torch.tensor([0.1]))
torch.tensor(torch.finfo().bits); torch.ones(1, dtype=torch.result_type(whole, 0.5))
torch.special.expit(whole - 1001); torch.ops.aten.div(whole, 3); torch.ops.aten.div.Tensor(whole, 3)
whole > 1000.5; torch.distributions.Normal(0.1, 1).mean; torch.fft.fftfreq(5); encoded()
whole.type(torch.Tensor); whole.double().type(dtype="torch.Tensor"); whole.type(torch.FloatTensor)
torch.compile(compiled, backend="aot_eager", fullgraph=True)(whole)
"""


def compiled(whole):
    return whole / 7 + torch.ones(3) + torch.tensor(0.5) + whole.to(torch.get_default_dtype())


def encoded():
    """Takes nn.Transformer's fast path, which gives zeros where it pads."""
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder, padding = nn.TransformerEncoder(layer, 1).eval(), torch.arange(4)[None] > 1
    with torch.no_grad():
        return encoder(torch.ones(1, 4, 8), src_key_padding_mask=padding)[0, 2:] == 0


def evaluate():
    names = {
        "torch": torch,
        "compiled": compiled,
        "encoded": encoded,
        "numpy": numpy,
        "nn": nn,
        "whole": torch.arange(1000, 1003),
        "seeded": lambda: torch.Generator().manual_seed(0),
        "in_helper": lambda work: Worker(work).result(),
    }
    found = {}
    for text in filter(None, map(str.strip, EXPRESSIONS.replace("\n", ";").split(";"))):
        value = eval(text, names)
        found[text] = value.dtype, value.tolist()
    return found
