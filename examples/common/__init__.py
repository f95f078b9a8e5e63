"""The data sets, networks and training code that the examples share.

These modules import each other by relative name, because the examples import this package as
`common`, and the reproductions as `examples.common`.
"""
