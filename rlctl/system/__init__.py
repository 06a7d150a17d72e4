"""This machine: files, processes, locks, devices, HTTP and starting Ray."""
