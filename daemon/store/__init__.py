"""The SQLite database: schema, writes, queries and ingestion of journals."""
