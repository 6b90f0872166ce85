"""Row kernels: one interface (`interface.Kernels`), written in Triton and in Numba."""
