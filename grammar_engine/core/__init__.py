"""The matcher's compiled core, described in `docs/internals/masks.md`. Python calls only `entry_points`."""
