"""Replay buffers. The folders import from the top down, and the files beside this one build on them.

storage/     a table's memory: the ring of records, the lock, the drawable keys, and the checking of rows
episodes/    what a `Replay` adds: steps linked into episodes, streams, and frame stacks
files/       saved folders and mapped files

table, replay          `Table` and `Replay`; `base` has what they share, including the draw
selectors, views       which rows a draw returns, and in what form; `configurable` is their base
drawn, prefetch        a draw's result, and `batches`
loading, sharing       opening a table from a file, and sending one to another process
settings               a table's arguments as JSON
mixture                `Mixture`, with `common_schema`
sequences              `SequenceReplayBuffer`, with `sequence_values`; `growing` reads its pickles of version 0.1
"""
