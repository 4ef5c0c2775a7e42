@echo off
rem The Makefile's install, demo and test, for Windows. In PowerShell, run .\make demo
setlocal
cd /d "%~dp0"
if not defined PYTHON set PYTHON=python
set target=%~1
if "%target%"=="" set target=demo
if "%target%"=="install" goto prepare
if "%target%"=="demo" goto prepare
if "%target%"=="test" goto prepare
echo On Windows, make takes install, demo or test. 1>&2
exit /b 2

:prepare
if exist .venv\Scripts\pip.exe goto install
"%PYTHON%" -c "import sys; assert sys.version_info[:2] not in [(3, minor) for minor in range(11)]" 2>nul
if errorlevel 1 (
  echo draftline needs Python 3.11 or newer. Put it on the path, or set PYTHON to it. 1>&2
  exit /b 1
)
"%PYTHON%" -m venv .venv
if errorlevel 1 exit /b 1

:install
if "%target%"=="install" goto build
if exist .venv\Scripts\draftline.exe goto %target%

:build
echo installing draftline into .venv and compiling its kernels, which takes a few minutes
.venv\Scripts\pip install --quiet --disable-pip-version-check --editable .
if errorlevel 1 exit /b 1
if "%target%"=="install" exit /b 0
goto %target%

:demo
.venv\Scripts\draftline bench --limit 4 --max-tokens 64 --show-answers
exit /b %errorlevel%

:test
.venv\Scripts\pip install --quiet --disable-pip-version-check "draftline[systems]"
if errorlevel 1 exit /b 1
.venv\Scripts\pytest @tests/systems/arguments.txt
exit /b %errorlevel%
