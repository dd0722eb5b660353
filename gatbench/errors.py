"""The exceptions for expected failures. The command line prints them without a traceback."""


class GatbenchError(Exception):
    """The base class. A message names the parameter or file, the cause and the remedy."""


class InputError(GatbenchError, ValueError):
    """A name, file, shape or option is invalid."""


class Unsupported(GatbenchError):
    """An implementation does not support the requested score, dtype or device, or its library cannot be loaded.

    `compare` records it as a row with status "unsupported", and the message as the row's reason.
    """


class InsufficientMemoryError(GatbenchError, MemoryError):
    """An operation was not started, because its estimated memory use exceeds the available memory."""
