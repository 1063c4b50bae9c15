"""Failures at run time. Misuse, such as a bad argument, raises ValueError or TypeError instead."""


class CragError(Exception):
    """Base of this package's run-time failures. The message names the cause and the remedy, and holds no key."""


class ModelError(CragError):
    """A local model could not be found, downloaded, converted or loaded."""


class GradingError(CragError):
    """Nodes could not be graded, and the policy asks for an exception."""


class SearchError(CragError):
    """A search failed. The corrective loop records it and goes on."""


class NoCorrectionError(CragError, LookupError):
    """A response carries no correction."""
