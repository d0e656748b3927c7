"""Trains, evaluates, predicts, checks, tunes or exports: `python main.py --help`."""

from pipeline import cli

if __name__ == "__main__":
    cli.main()
