"""Measures the settings of `fastattn.tuning` on a GPU. Importing a module here imports Triton.

`tunables` lists the settings and their candidates, `trials` is what a worker process does with one
candidate, and `search` decides which to try and which to keep.
"""
