"""A stand-in for `Workers`, whose calls see what a test has patched."""

from contextlib import AbstractContextManager

from fastattn.testing.workers import Lost


class Hang(Exception):
    pass


class InProcess(AbstractContextManager):
    def __init__(self, prepare=None):
        pass

    def __exit__(self, *_):
        pass

    def map(self, function, jobs, **limits):
        for job in jobs:
            try:
                yield job, function(*job)
            except Hang:
                yield job, Lost("no result", hung=True)
            except RuntimeError as error:
                yield job, Lost(str(error))
