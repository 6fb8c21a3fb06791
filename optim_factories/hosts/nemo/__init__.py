"""NeMo 2's optimizer and scheduler modules, on Lightning. Imports nemo."""
