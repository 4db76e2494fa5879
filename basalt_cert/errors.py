"""Exceptions, sorted by whose fault it is."""

from collections.abc import Iterable
from difflib import get_close_matches


class KcertError(Exception):
    """Carries one message that is fit to show to a user."""


class InputError(KcertError):
    """Bad usage or an unreadable file: the user can mend it."""


class DeviceError(KcertError):
    """A device, its driver or the code under test crashed, hung or would not build."""


class HungError(DeviceError):
    """The worker passed its time limit and was killed."""


class OutOfMemoryError(DeviceError):
    """The device has no memory left, which counts against nobody."""


class AlteredError(KcertError):
    """A signed file is not what its signer signed."""


class UnknownSignerError(KcertError):
    """A file is intact, but nothing says whose key signed it."""


class NotSignedError(InputError):
    """A file is well-formed, but is no signed document of kcert's."""


def unknown(kind: str, name: str, known: Iterable[str]) -> str:
    """Say that `name` is no known `kind`, and offer the nearest or else all of them."""
    by_lower_case = {choice.lower(): choice for choice in known}
    nearest = get_close_matches(name.lower(), by_lower_case, n=1)
    if nearest:
        return f"unknown {kind} {name!r}; did you mean {by_lower_case[nearest[0]]!r}?"
    return f"unknown {kind} {name!r}; choose from {', '.join(by_lower_case.values())}"


def describe(error: BaseException) -> str:
    """A foreign exception as one bounded line."""
    text = " ".join(str(error).split())[:600]
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
