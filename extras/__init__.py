"""Further self-contained scripts."""
