"""Rows in memory and on disk, and the readers of libffm text and of tables.

    files         `Files`: the paths, and how to read them
    compression   unpacks them
    budget        how much memory rows may take, how long a line and how wide a table may be

Rows of `(field, feature, value)` entries, which a model trains on:

    dataset       `Dataset`: checked rows with their labels
    libffm/       reads and writes them as text
    blocks        joins Datasets
    disk_cache    keeps those that exceed the budget
    vocabulary    numbers the ids that occur
    copies        finds rows that are copies of each other
    timeline      orders and splits rows by their time

Tables of raw columns, which `encoding/` turns into such rows. Only these import Arrow:

    table         `Table`: any library's table as named Arrow columns
    distinct      a column as its distinct cells and an id for each row
    table_reader  reads files as tables, in blocks
    dialect       finds a text file's delimiter, header and names
    delimited     parses CSV and its kin
    json_lines    parses JSON Lines
    arrow         moves arrays between Arrow and NumPy
"""
