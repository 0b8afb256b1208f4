"""The APIs: what a request may say, and the shape of its response."""
