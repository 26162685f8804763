"""`python -m kvrelay` is the `kvrelay` command."""

from kvrelay._entry import main

if __name__ == "__main__":
    main()
