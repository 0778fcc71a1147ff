"""The tables and the report of `classify`."""
