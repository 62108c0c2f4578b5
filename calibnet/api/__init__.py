"""The functions under the commands. Each writes files only if it is given `out`."""
