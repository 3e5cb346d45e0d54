"""The CPU back end: vectorised, threaded machine code through LLVM."""
