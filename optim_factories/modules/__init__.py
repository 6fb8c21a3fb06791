"""Adapters to NeMo's optimizer and scheduler modules, and to Lightning. Imports nemo."""
