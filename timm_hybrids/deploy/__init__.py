"""Faster copies of a model, and verified files for ONNX Runtime, LiteRT, boards and ExecuTorch."""
