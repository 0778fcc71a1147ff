"""Study sources (directory, PACS, uploads), the label store, and the datastore that combines them."""
