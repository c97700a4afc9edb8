"""The parts of translate.py: its text, its checkpoints, its training and its decoding."""
