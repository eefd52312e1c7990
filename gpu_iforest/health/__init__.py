"""What scored rows say about the plant: counts, events and incidents.

`Watch.observe` turns each block into a few small tables, wherever it was scored. `Watch.update` takes those
in order, and holds all that lasts from block to block. So batches, workers, nights and receipts cut alike.
"""
