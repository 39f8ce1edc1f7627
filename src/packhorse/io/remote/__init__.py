"""Files on other machines, through fsspec.

Read ``client.py`` first. Its ``Remote`` makes every request, tries it again, and checks the answer.
"""
