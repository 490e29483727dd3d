"""floatx's own exception."""


class FormatError(ValueError):
    """A file is damaged, inconsistent or in a layout that floatx does not know."""

    __module__ = "floatx"
