"""One vendor report from many certificates."""
