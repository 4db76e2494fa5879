"""The spread of honest rounding: how far results fall apart when the reference is rounded at random.

A worst-case bound adds up every error with the same sign, and so grows blunt along a chain of steps. Real
errors are nearly independent. So the reference runs in float64 once as it is, for the truth, and a few times
more with a random error wherever an honest kernel rounds. Nothing here ever sees a kernel's result.
"""
