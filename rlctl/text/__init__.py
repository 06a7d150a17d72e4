"""Text that is safe to show, store and parse: display, decoding, redaction and thinking blocks."""
