"""What differs between the supported releases of each library, one module per library."""
