"""`gatbench install-dgl`."""

import click


@click.command("install-dgl")
def command() -> None:
    """Install DGL's CPU build, also on Python 3.13 and later.

    DGL has no wheel after Python 3.12. This downloads the 3.12 wheel, recompiles its one Python extension with the C++
    compiler (CXX, or c++), and installs it with pip. An installed DGL is kept, unless it is the obsolete 0.1.x.
    """
    from gatbench.runtime.dgl_installation import install_dgl

    click.echo(install_dgl())
