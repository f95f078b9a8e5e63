"""The models and the plain PyTorch baselines that lipkern is measured on and against."""
