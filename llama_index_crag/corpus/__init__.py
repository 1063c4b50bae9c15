"""A folder of documents: reading it, and keeping its Qdrant index current. Needs the `cli` extra."""
