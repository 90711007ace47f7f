"""The contenders and the stopwatch of speed.py and endurance.py."""
