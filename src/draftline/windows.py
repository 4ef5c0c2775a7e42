"""The calls to Windows that no portable library makes. Elsewhere it is empty."""

import sys

if sys.platform == "win32":
    import ctypes
    import msvcrt
    from ctypes import byref, windll
    from ctypes.wintypes import DWORD, HANDLE
    from functools import cache
    from pathlib import Path

    # Nothing inherited; all rights for the system, administrators and one user. The user is named,
    # since the owner of what an elevated terminal makes is the group of administrators.
    _PRIVATE = "D:P(A;OICI;FA;;;SY)(A;OICI;FA;;;BA)(A;OICI;FA;;;{})"
    _OWN_TOKEN, _TOKEN_USER = HANDLE(-4), 1
    _DACL, _ALL_RELATIONS, _JOB_CPU_RATE = 4, 0xFFFF, 15

    @cache
    def _user_id() -> str:
        user, text, api = (HANDLE * 32)(), ctypes.c_wchar_p(), windll.advapi32
        size = ctypes.sizeof(user)
        is_known = api.GetTokenInformation(_OWN_TOKEN, _TOKEN_USER, user, size, byref(DWORD()))
        if not is_known or not api.ConvertSidToStringSidW(HANDLE(user[0]), byref(text)):
            raise ctypes.WinError()
        return str(text.value)

    def restrict_to_owner(path: Path) -> None:
        """Does nothing on a drive that has no permissions, such as a FAT one."""
        parse = windll.advapi32.ConvertStringSecurityDescriptorToSecurityDescriptorW
        if not parse(_PRIVATE.format(_user_id()), 1, byref(descriptor := HANDLE()), None):
            raise ctypes.WinError()
        windll.advapi32.SetFileSecurityW(str(path), _DACL, descriptor)
        windll.kernel32.LocalFree(descriptor)

    def bytes_in_pipe(descriptor: int) -> int:
        pipe, count = HANDLE(msvcrt.get_osfhandle(descriptor)), DWORD()
        windll.kernel32.PeekNamedPipe(pipe, None, 0, None, byref(count), None)
        return count.value

    def processor_records() -> bytes:
        """Returns every SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX, end to end."""
        ask, size = windll.kernel32.GetLogicalProcessorInformationEx, DWORD()
        ask(_ALL_RELATIONS, None, byref(size))
        records = ctypes.create_string_buffer(size.value)
        return records.raw if ask(_ALL_RELATIONS, records, byref(size)) else b""

    def job_cpu_rate() -> bytes:
        """Returns this process's JOBOBJECT_CPU_RATE_CONTROL_INFORMATION, or zeros."""
        record = ctypes.create_string_buffer(8)
        windll.kernel32.QueryInformationJobObject(None, _JOB_CPU_RATE, record, 8, None)
        return record.raw
