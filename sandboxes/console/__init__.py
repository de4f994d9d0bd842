"""The web console. Nothing here is imported until the first request for it."""
