"""Read the sheets that people bring: CSV, TSV, Excel and Parquet."""
