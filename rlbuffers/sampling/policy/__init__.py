"""The policy's half of the loop: following its changes, copying it to where it runs, and calling it."""
