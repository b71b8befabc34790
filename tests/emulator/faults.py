"""What stops a kernel."""


class Fault(Exception):
    """The kernel did something that is wrong on a GPU, or that may be."""


class Unmodelled(Fault):
    """The kernel may well be right, but the emulator does not know what it asks for."""
