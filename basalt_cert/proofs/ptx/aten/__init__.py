"""A PyTorch function as the reference: it runs as written, and its tensors' cells are kept as terms."""
