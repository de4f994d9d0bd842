"""What stops a client: the end of its access, and the bound on its rate."""
