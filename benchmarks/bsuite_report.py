"""Says where this command is."""

raise SystemExit("error: this command has moved: give the same arguments to `python -m solorl_tools.bsuite_report`")
