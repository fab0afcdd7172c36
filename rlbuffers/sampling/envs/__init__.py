"""The environments' half of the loop: making them, stepping them one by one, reaching them and copying them."""
