"""CMRNext (Cattaneo and Valada, IEEE T-RO 2025), for the checkpoints that its authors publish."""
