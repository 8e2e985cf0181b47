"""Tables, figures and one self-contained page, for any command that reports."""
