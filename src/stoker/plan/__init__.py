"""Which frames of which records go where in each batch. Integers only: no data is read here."""
