"""What a command does from start to end: a run, a replay, a soak, a fleet."""
