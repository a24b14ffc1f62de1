"""From a module or a checkpoint to a model folder. Everything here needs PyTorch."""
