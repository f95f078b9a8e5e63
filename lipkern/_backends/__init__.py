"""Each op on real tensors: the extension, Triton or plain PyTorch, by device."""
