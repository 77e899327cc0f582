"""The adapter for skorch nets. Importing any of its modules loads torch."""
