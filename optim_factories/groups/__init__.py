"""Which parameter gets which rate and decay."""
