"""Writes the recorded results into the page of PIC's results, its plots, and the README's headlines."""

from .pic import docs

if __name__ == "__main__":
    docs.main()
