"""Exports a module or a checkpoint as a model folder. Everything here needs PyTorch."""
