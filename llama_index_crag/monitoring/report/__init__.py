"""Self-contained HTML pages: the report on a log, and the parts that other pages share."""
