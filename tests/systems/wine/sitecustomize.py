"""Keeps Python from the functions that Wine 8 lacks, or only pretends to have."""

import _winapi
import os
import sys


def refuse_link(*arguments, **options):
    raise OSError(None, "as on Windows, a user has no right to make links", None, 1314)


del _winapi.CopyFile2
os.symlink = refuse_link
sys.modules["_wmi"] = None
