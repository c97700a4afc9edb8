"""Luong's and Bahdanau's attention, for recurrent decoders."""
