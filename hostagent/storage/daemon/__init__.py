"""A node's storage daemon, which shows stacks of layers as files. It outlives the host agent."""
