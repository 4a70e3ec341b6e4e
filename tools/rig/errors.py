"""The error that the rig raises."""


class RigError(Exception):
    """A program or a mount did not do what was asked; the message is meant for the user."""
