"""Update rules, backends, parameter groups and loss scaling. Imports torch, and knows nothing of NeMo."""
