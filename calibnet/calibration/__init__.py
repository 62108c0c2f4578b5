"""The pipeline that calls the stages in order, and the assembly of its result."""
