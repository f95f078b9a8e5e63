"""`Constraint` and the functional API."""
