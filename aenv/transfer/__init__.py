"""Files and folders, to and from a sandbox."""
