"""What the races in torch.load share."""

import io

import torch


def saved(value: object) -> io.BytesIO:
    torch.save(value, file := io.BytesIO())
    return io.BytesIO(file.getvalue())
