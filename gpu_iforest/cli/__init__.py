"""The `gpu-iforest` command."""

from gpu_iforest.cli.commands import cli, main

__all__ = ["cli", "main"]
