"""Files that run in the emulated host. They are copied into its images and never imported here."""
