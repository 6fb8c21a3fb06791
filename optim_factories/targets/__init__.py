"""What configs point at. Saved configs store these import paths, so nothing here moves or is renamed.

Each target imports its heavy library only when it is called.
"""
