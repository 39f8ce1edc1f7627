"""The ``packhorse`` command line.

Read ``main.py`` first. Each command has a module of its name, which is imported only when it is run.
``options.py`` has the options that commands share, and ``output.py`` how they print.
"""
