"""`pytest --kcert`: a test's own comparisons, judged against the calls that made their reference side."""
