"""FX: symbolic_trace, make_fx, and the traces inside every compile."""
