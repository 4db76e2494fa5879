"""The contract language: its model, its loader and its expressions."""
