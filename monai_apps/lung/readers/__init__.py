"""Finding CT scans, and reading them into validated volumes of Hounsfield units."""
