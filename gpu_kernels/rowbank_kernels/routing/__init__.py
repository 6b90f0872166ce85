"""The trainer's kernels. Importing one loads Numba, so the client does that on first use."""
