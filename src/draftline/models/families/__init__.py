"""One file for each family. Each defines `FAMILY`, and the registry finds it."""
