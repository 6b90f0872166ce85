"""After how many of the workload's steps the tests save, stop or crash."""

BASE = 10
INCREMENT = 14
STAGED = 19  # Only an odd step can be left staged.
END = 28
