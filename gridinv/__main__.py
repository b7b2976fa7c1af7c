"""`python -m gridinv`."""

from gridinv.cli import main

if __name__ == "__main__":
    main()
