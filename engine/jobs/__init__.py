"""Work that the command line hands to a subprocess: check, grade and export."""
