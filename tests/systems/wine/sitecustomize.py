"""Hides two optional parts of Python that call functions which Wine 8 lacks."""

import _winapi
import sys

del _winapi.CopyFile2
sys.modules["_wmi"] = None
