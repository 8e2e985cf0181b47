"""Find files, read headers, decode pixels and bring them to one grey scale."""
