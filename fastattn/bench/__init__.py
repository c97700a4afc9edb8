"""The one harness, under `fastattn bench`, `fastattn tune` and the scripts in benchmarks/.

problem     the inputs of a workload, and the work that they ask for
contenders  how a rival is written, and the step that runs one
runs        a `Workload`, and the `Run` that checks and times one of its contenders
timing      the clocks
figures     what is made of a time
counts      what is counted without a GPU
operations  each operation's inputs at any size, and its rivals
points      an operation at given sizes, as a workload
tuner       the search for faster tiles and handovers
"""
