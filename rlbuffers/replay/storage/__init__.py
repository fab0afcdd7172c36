"""A table's memory, and the reading and writing of its rows. Nothing here knows of episodes.

memory, header     the block of bytes, and the counters at its start
records, packing   the ring of rows, and the heap that holds padded fields without their padding
jagged, ring       fields with no maximum in that heap, and how its memory follows them
compression        compressed arrays in that heap, through the `codecs`
updates, journal   checking new values for stored rows, and writing them so that a crash tears no row
pool               the keys that can be drawn, and their priorities
validate           a caller's values as columns, ready to store
batch_arrays       the arrays that a draw fills
lock, rate_limit   access from several threads and processes
"""
