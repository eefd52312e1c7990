"""The report's page and charts. They need the `report` extra."""
