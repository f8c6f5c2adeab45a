"""From stored predictions to tables and figures."""
