"""The strategies that measure and project weights, and a constraint's plan for running them."""
