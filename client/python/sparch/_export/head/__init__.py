"""Cuts a whole model at its embedding modules, and exports the rest as an ONNX graph."""
