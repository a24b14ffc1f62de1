"""Cuts a whole model at its lookups, and exports what comes before and after as ONNX graphs."""
