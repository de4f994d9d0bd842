"""E2B's code interpreter protocol. The daemon imports none of this until it is first used."""
