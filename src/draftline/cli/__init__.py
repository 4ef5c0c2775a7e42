"""The `draftline` command, with one file for each subcommand."""
