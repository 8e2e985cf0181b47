import click


@click.group()
def engines() -> None:
    """Build, list and check inference engines."""
