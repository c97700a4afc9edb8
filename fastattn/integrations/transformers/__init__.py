"""`attn_implementation="fastattn"`, for any model of transformers, which is imported only later.

interface     `register()`, and the attention function
masks         the masks that it asks for
fully_masked  what a query that sees no key gets
"""

from fastattn.integrations.transformers.interface import register

__all__ = ["register"]
