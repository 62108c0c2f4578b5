"""The compact matcher, whose weights ship with the package."""
