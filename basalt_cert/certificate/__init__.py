"""The signed record of a run: its model, its scores, its signatures and whom to trust."""
