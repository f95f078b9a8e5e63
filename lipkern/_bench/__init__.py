"""`python -m lipkern bench`, with its models and its eager PyTorch baselines."""
