"""The same as `solorl-sweep`."""

from solorl_tools.sweep import main

main()
