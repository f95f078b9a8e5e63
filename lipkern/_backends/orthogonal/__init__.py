"""Orthogonal layers, in torch's matrix products on every device."""
