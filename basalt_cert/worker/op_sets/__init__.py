"""A library's whole set of ops, each called as the library's own tests call it, and with other values."""
