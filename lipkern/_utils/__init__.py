"""Helpers that know nothing of lipkern."""
