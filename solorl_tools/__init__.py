"""The commands solorl-sweep and solorl-report. They import neither torch nor a script."""
