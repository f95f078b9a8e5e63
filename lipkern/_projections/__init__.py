"""Projection strategies. A module here that calls `register_projection` adds one."""
