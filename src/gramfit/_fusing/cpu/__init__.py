"""Programs as LLVM IR with explicit vectors. Only numbers and our own names enter the source."""
