"""The one public port: streams sandbox traffic to the nodes, and passes the rest to Django."""
