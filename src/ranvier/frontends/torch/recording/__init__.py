"""Runs a Python function on tensors that have no values, and records what it does as a functional graph.

`session.record` is the way in. `recorder` sees each op, `cells` follows what it reads and writes, and `effects`
audits everything else that the function changes.
"""
