"""What changes under `torch.distributed`."""
