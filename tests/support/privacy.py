"""Whether only its owner may use a file, on any system."""

import re
import stat
import sys

_EVERYONE_ELSE = r"\(A;[^)]*;(WD|BU|AU|IU)\)"  # everyone, users, authenticated and interactive ones


def is_private(path):
    if sys.platform != "win32":
        return not stat.S_IMODE(path.stat().st_mode) & 0o077
    from ctypes import byref, c_ulong, c_wchar_p, create_string_buffer, windll

    descriptor, text, dacl = create_string_buffer(4096), c_wchar_p(), 4
    assert windll.advapi32.GetFileSecurityW(str(path), dacl, descriptor, 4096, byref(c_ulong()))
    spell = windll.advapi32.ConvertSecurityDescriptorToStringSecurityDescriptorW
    assert spell(descriptor, 1, dacl, byref(text), None)
    return not re.search(_EVERYONE_ELSE, text.value)
