"""The same as `solorl-report`."""

from solorl_tools.report import main

main()
