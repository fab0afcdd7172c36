"""What a dataset holds, found in bounded memory, for `rlbuffers inspect`."""
