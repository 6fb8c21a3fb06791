"""Every Python process of the tests runs this first. At its defaults, the collector is a quarter of NeMo's import."""

import atexit
import gc

gc.set_threshold(100_000, 20, 100)
atexit.register(gc.freeze)  # or it would walk all that was imported, to free a process that is ending
