"""Writing EROFS images: the builder does so for templates, and a node for the files of a capture."""
