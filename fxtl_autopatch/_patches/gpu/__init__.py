"""CUDA graphs, Triton, and one thread a GPU."""
