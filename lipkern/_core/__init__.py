"""Geometry, linear operators, optimiser configuration and errors."""
