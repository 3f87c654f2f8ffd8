"""CUDA graphs and Triton."""
