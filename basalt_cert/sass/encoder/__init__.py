"""Turns the text of single instructions into their bits, and has nvdisasm confirm each result."""
