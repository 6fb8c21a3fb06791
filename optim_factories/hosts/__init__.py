"""Adapters to the trainers that drive an optimizer. `lightning` and `mcore` are what two of them stand on."""
