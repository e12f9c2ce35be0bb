"""The parts of tokenise.py."""
