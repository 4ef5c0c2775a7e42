"""Models and drafters whose right answers are known."""
