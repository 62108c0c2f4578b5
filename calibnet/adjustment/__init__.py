"""Match selection, the objective, the Theseus layer and covariance. Knows no network."""
