"""Cervical vertebral maturation: landmarks -> parameters -> model -> stage -> report."""
