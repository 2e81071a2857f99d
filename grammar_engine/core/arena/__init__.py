"""The arena: its memory layout, and the interned nodes that it holds."""
