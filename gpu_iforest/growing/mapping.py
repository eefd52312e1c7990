from gpu_iforest.detectors.mapped import mapped_chunks as mapped_chunks
