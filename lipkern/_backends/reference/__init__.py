"""Each op in plain PyTorch: the specification, and the back end for devices without a kernel."""
