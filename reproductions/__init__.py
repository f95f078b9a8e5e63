"""The papers' studies, and the comparisons of methods and libraries.

Run one from the repository's root, as `python -m reproductions.NAME`.
"""
