"""Proofs about NKI kernels for AWS Trainium, over whole ranges of shapes. See docs/nki.md."""
