"""The public classes: thin, and importing `render` only when something is shown."""
