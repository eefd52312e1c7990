"""What scored rows say about the plant: counts, events and incidents.

An `Observer` turns each block into a few small tables, wherever it was scored. A `Watch` takes those in
order, and holds all that lasts from block to block. So batches, workers, nights and receipts cut alike.
"""
