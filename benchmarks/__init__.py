"""Benchmarks beside stock PyTorch. Run them with `pytest benchmarks`.

Each `test_*.py` is a suite, which gives its workloads' shapes and their targets. A target is a
speed-up on an H100, and is met only if it is met on every clock. Where none is set over PyTorch it
is 0.95, since `auto` should never be slower. All compute in bfloat16. `fastattn.bench.contenders`
says what each rival runs, and `fastattn.bench.figures` how each field is measured.

Before a contender is timed, its results with dropout off must pass the accuracy rule against the
reference backend. One that fails is reported and not timed, except that a headline model keeps its
times, marked DISAGREES. That leaves the kernels' dropout unchecked, so the results also hold the
outcome of `fastattn check`: see `run_file`. Unless that passed, the report marks each of our rows
and the plots' titles.

Without a GPU the suites rehearse: tiny sizes in the interpreter, checked for agreement, with no
time. FASTATTN_REHEARSE=1 takes the same tiny sizes on a GPU.
"""
