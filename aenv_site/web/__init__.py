"""What the web process adds to Django: errors, parsing, the handler of requests and the console's middleware."""
