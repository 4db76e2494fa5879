"""The third source of trials: short programs of the ops that compilers like to rewrite together."""
