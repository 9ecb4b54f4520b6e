"""Run the command line as `python -m fmc_utils`."""

from fmc_utils.cli import main

main()
