"""The tape: keep a step's gradients as the tensor operators that computed them. docs/tape.md is the manual.

    tracing.py      watches the operators of a training step, and gives a `Trace`
    tracking.py     knows which call has last written each storage
    writing.py      turns a trace into the stored program and constants
    parsing.py      reads those back and checks them, since a tape is data from outside
    interpreter.py  runs a parsed program
    comparing.py    finds the first operator in which two programs differ

`torch/collectors/tape.py` decides for each step whether its tape can be trusted.
"""
