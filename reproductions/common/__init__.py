"""The training runs, baselines and reports of the reproductions."""
