"""Many certificates at once: comparisons, and vendor reports."""
