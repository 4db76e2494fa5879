"""Views of results, for the terminal and as HTML. They read results and decide nothing."""
