"""Runs kcert on many machines and collects their certificates."""
