"""Disk servers: processes that answer the reads and writes of the files that the server has placed with them.

Each has a folder, a mount and a keeper of its own. It decides nothing and remembers nothing: the server tells it what a
file is made of when the kernel first asks for that file.
"""
