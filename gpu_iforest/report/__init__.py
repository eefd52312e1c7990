"""The report's page. `charts` and `page` need the `report` extra; `timeline` does not."""
