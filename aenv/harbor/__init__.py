"""Runs Harbor's trials on aenv. Only `environment` imports Harbor, which needs Python 3.12."""
