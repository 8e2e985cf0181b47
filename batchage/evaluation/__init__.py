"""Results against readings: the tables and figures of the PEARLS paper."""
