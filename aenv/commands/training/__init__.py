"""The commands for sets of tasks, and for the runs that train on them."""
