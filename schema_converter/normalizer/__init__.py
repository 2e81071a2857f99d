"""Reduces intersections, unions and complements of schemas to plain lists of constraints."""
