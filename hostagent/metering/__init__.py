"""Measuring what each sandbox and the host use, and getting each measurement to the control plane once."""
