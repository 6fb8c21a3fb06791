"""Any config inside megatron-core's optimizer, for NeMo 2 and for Megatron-Bridge. Imports megatron.core."""
