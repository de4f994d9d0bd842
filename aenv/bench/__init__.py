"""`aenv bench`: an installation, timed through the E2B SDK beside its bare runtime."""
