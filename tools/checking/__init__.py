"""How gpu_check.py runs its stages against the clock, and how it counts their tests."""
