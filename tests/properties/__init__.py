"""A property takes `Choices`, makes one call from them, and raises if its results are wrong.

`test_seeded` runs the same few cases of each on every run. `campaign` runs fresh ones.

No fixed case may miss the accuracy rule. A small one is made on up to eight draws of values, and
each tensor is judged once on all of them, so that the rule has enough elements to be fair. A fresh
case can still miss by rounding, and so can the reference backend.
"""
