"""`torch.ops.lipkern.*`: schemas, fake implementations and autograd."""
