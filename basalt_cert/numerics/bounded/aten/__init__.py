"""PyTorch references on the rules, through ATen dispatch. It is imported only when one is run."""
