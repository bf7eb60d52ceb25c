"""The judge: tolerances, comparison, and the cause of an error. It knows no backend."""
