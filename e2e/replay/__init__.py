"""Replays multi-turn traffic against a server with the plugin and one without, and compares them."""


class ReplayError(RuntimeError):
    """Its message is all that the user needs to see."""
