"""Keeping experience, and drawing from it.

What users make:
    table, replay, mixture      the buffers; `base` has what the first two share, and `widening` a mixture's schema
    selectors, views            which rows a draw returns, and in what form; `parts` has what those share
    sequences                   the buffer with no schema, which stands apart; `growing` is its storage

A write, in order:
    intake, arrivals            check the caller's values, and turn them into columns; `autoreset` warns of a mistake
    stacks, streams, appender   a Replay's frames, its open episodes, and the linking of new steps
    store, runs                 the ring of records, and the ring of packed bytes

A draw, in order:
    pool                        the drawable rows and their masses, as a selector sees them
    drawn, steps                a batch's arrays, and the reading of a Replay's steps into them
    feeding                     `batches`: draws made ahead, on a device

Memory and processes:
    memory, opening, header     where a table lives, how it gets that memory, and the counters at its start
    lock, waiting, sharing      turns, waits for rows or room, and passing a table to another process

Files:
    saving, manifest, settings  `save` and `load`, the folder's arrays, and a table's arguments as JSON
"""
