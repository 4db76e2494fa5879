"""Stack files: a user's own kernels, and the settings beside them."""
