"""Compiled kernels for x86 CPUs. They are built from csrc/ at installation, where there is a compiler."""
