"""A node's storage daemon, which shows stacks of layers as files. It outlives the host agent.

It also outlives an upgrade, and starts `keeper`, `server`, `uploader` and `disk_servers.server` with `python -m`. So
those modules must keep their names and their arguments, and the server and the uploader their messages.
"""
