"""The one exception that the command line prints without a traceback."""


class BatchageError(Exception):
    """A fault that the user can act on; the message says how."""

    exit_code = 1
