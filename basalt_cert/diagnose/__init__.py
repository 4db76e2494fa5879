"""What follows a failure: shrinking it, confirming its cause, grouping it with its like, reproducing it."""
