"""Export, ONNX, and weights that are swapped into a model."""
