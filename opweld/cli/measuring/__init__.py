"""What `opweld bench` measures with."""
