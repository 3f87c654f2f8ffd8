"""Layers that keep tensors of their own making."""

from torch import nn


def stateful_layers():
    from torch.nn.utils import parametrizations, prune

    return [
        lambda: nn.LSTM(4, 4),
        lambda: nn.GRU(4, 4),
        lambda: prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.5),
        lambda: nn.utils.weight_norm(nn.Linear(4, 4)),
        lambda: parametrizations.spectral_norm(nn.Linear(4, 4)),
    ]
