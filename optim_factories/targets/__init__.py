"""What configs point at. Saved configs store these import paths, so nothing here moves or is renamed.

Each target is a small typed function that imports its heavy library only when it is called. NeMo-Run's parser reads
their annotations, which is why they use Optional and Union, and why counts also accept a float such as 2e3.
"""
