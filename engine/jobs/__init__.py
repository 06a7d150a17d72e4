"""The jobs that the command line runs in a subprocess: check, doctor, grade and export."""
