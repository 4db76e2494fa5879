"""Number formats, values that carry their error, and Freivalds' check. Nothing here runs a kernel."""
