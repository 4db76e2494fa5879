"""A cubin as text that can be edited, and back."""
