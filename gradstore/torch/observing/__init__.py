"""Observe the forward and backward passes of a model, so that `diverge` and `scan` can name a cause.

    calls.py     knows which module is running, and which module made each node of the autograd graph
    observer.py  turns those calls into the rows of a step's `observations`
    tensors.py   finds the tensors among a call's arguments and results, and measures them

`torch/collectors/observations.py` attaches the rows to a step.
"""
