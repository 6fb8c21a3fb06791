"""The bundled training job, and launching it."""
