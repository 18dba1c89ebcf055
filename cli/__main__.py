"""`python -m kvbaton.cli` is the `kvbaton` command."""

from .main import main

main()
