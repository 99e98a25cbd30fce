"""The graph editor: edits that rewrite a spec's text in place."""
