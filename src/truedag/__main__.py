"""The entry point of `python -m truedag`."""

from truedag.cli import main

main()
