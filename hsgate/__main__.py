"""`python -m hsgate`, which is how a user's service starts the command line."""

from hsgate.cli.main import main

main(prog_name="hsgate")
