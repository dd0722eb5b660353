"""The entry point of `python -m gatbench`."""

from gatbench.cli import main

if __name__ == "__main__":
    main()
