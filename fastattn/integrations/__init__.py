"""fastattn inside other libraries. None of them is imported until its integration is called."""

from fastattn.integrations import transformers

__all__ = ["transformers"]
