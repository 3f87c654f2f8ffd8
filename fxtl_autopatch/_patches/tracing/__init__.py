"""FX, make_fx and TorchScript, and the traces inside every compile."""
