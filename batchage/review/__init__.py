"""Pictures that let a person check a result."""
