"""Reads NVIDIA machine code, and follows a thread through it, with no GPU."""
