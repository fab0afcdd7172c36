"""Tables on disk, in the formats of docs/format.md.

manifest     a saved folder: a manifest and `.npy` arrays, replaced atomically
saved_rows   a table's rows to and from those arrays
mapped       a `path=` file, which is the table's memory itself
"""
