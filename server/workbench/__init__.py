"""Checking, converting and sampling grammars with no model, for the command line and the routes alike."""
