"""Evidence about kernels that needs no GPU: values, compiled code and counts of work.

Importing this package imports no Triton, so that `strict_interpreter.install()` can come first.
"""
