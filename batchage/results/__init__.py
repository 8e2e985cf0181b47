"""The results folder: its Parquet schema, writing and reading."""
