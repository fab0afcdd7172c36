"""Worker processes: starting, commanding, watching, replacing and ending them."""
