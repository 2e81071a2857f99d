"""Parses the JSON of a schema into its typed form, lazily, one subschema at a time."""
