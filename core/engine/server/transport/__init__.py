"""HTTP itself: sockets, TLS, the checks before a route, and sending a response."""
