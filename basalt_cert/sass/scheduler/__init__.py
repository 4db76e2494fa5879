"""Works out stalls, yields, scoreboards and waits for instructions that stay where they are."""
