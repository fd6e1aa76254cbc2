"""Turn a table's columns into entries. See docs/columns.md.

encoder    `Encoder`; start here
sparse     `FieldMap`, which takes its place for sparse matrices

To encode, each column's distinct cells go through:
values       cells of any type as keys and numbers
times, numerals, lists   those that are times, formatted numbers, or several values
columns      `Column`, and the `ROLES` with their readers; a new role goes here
fields       `Field` gives each value its slot, which it finds through `lookup`
plan         writes the entries of the slots, and adds those of the `joins` and the `crosses`
records      takes a single record to the same kernels, in one compiled call

To fit, `passes` goes through the blocks, and each column's `column_fitter` takes three steps:
guessing     choose its reading, which is a role and a format; every guess is here
counting     count its values, on disk if need be, and collect the text that `names` holds
field_fitter grow each field's vocabulary and its bins; a new field grows from none

For a log in the order of time:
event_time   find the column of its times, and keep the parts that apply to later rows
new_values   encode each training row again, as of its own time

growing      take the same steps for `partial_fit`, and map the old features to the new
forgetting   drop the features of values that no longer occur
describing   say in words what each feature stands for
storage      the encoder in a model file
summary      the summary of the columns, with their drift
faults       warnings about the columns

A *key* is 64 bits that stand for a cell's value, however it is typed or spelled. A *slot* is a
feature's number within its field. A *block* is some consecutive rows; a table in memory is one.
"""

from ffm_gpu.encoding.encoder import Encoder

__all__ = ["Encoder"]
