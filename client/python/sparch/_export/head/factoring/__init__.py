"""Factors a head, so that each value is computed once for a request, an item or a candidate."""
