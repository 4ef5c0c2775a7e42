"""One file for each family. Any module here that defines `FAMILY` is found by the registry."""
