"""The failures that fedloom explains itself. Each message names a cause and a cure."""


class FedloomError(Exception):
    """A run could not go on. The command line prints the message and exits with `status`."""

    status = 1


class Refused(FedloomError, ValueError):
    """The request cannot be right, and nothing was trained."""

    status = 2


class Diverged(FedloomError):
    """A loss or a weight stopped being finite."""
