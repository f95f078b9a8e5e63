"""The layer registry. A module here that calls `register_kind` adds a family of layers."""
