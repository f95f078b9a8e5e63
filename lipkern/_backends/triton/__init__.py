"""Batched Lanczos iteration on the GPU. Importing a module here imports Triton."""
