"""What every process that answers the kernel has: the server, and each disk server."""
