"""What `solorl-migrate` knows of formats 1 and 2: `base.py` for all scripts, and a module for each."""
