"""The live page: a local server and its static files."""
