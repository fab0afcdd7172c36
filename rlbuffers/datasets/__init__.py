"""Files of other libraries: reading them into a `Replay`, describing them, and writing Minari."""
