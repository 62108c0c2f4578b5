"""Lightning modules, data and losses."""
