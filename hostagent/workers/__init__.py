"""A node's workers. Each runs a share of the sandboxes, so that the host agent itself has only to decide."""
