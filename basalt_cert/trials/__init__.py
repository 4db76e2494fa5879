"""Trials: inputs, the calls to make, and what is expected of them. One module for each source of them."""
