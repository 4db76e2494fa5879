"""Watches a PyTorch program as it runs, and reports each call with the inputs that it really received."""
