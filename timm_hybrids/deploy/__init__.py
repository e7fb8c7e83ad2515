"""Faster copies and ONNX files."""
