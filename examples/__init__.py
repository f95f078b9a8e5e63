"""Short programs to copy from, one task each. Run one as `python examples/NAME.py`."""
