"""The command completion."""

import click
from click.shell_completion import BashComplete, FishComplete, ZshComplete

SHELLS = {shell.name: shell for shell in (BashComplete, ZshComplete, FishComplete)}


@click.command()
@click.argument("shell", type=click.Choice(list(SHELLS)))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print a script for Tab completion in your shell.

    \b
      eval "$(gpu-iforest completion bash)"    in ~/.bashrc, or zsh in ~/.zshrc
      gpu-iforest completion fish | source     in ~/.config/fish/config.fish
    """
    click.echo(
        SHELLS[shell](context.find_root().command, {}, "gpu-iforest", "_GPU_IFOREST_COMPLETE").source()
    )
