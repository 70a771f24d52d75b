"""A whole dataflow as calls of the engine, planned for fixed shapes and played without Python.

`lowering` turns primitives into the `steps` of a `draft`, on `values` whose addresses are symbolic.
`scratch` then gives each its memory, and `player` runs them.
"""
