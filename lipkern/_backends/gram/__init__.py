"""Clips the singular values of matrices with powers of their Gram matrices, in torch operations."""
