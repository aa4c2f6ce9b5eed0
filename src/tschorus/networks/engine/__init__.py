"""Runs one forward pass definition as an ONNX graph on the CPU, or with torch on other devices and in training."""
