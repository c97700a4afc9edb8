"""What `fastattn bench` and the suites in benchmarks/ share.

`problem.py` says how an operation describes its inputs and its work, `contenders.py` how a rival is
written and run, `figures.py` what is made of a time, and `counts.py` what is counted without a GPU.
Each other file is one operation's.
"""
