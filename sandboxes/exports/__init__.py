"""A snapshot's files as an OCI archive. The API gives out a link, and the gateway has the archive made for it."""
