"""What scored rows say about the plant: counts, events and findings."""
