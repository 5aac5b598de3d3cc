"""Sources, and the ways to compose them."""
