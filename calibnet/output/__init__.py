"""Result files, the report and W&B."""
