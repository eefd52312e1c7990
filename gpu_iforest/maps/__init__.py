from gpu_iforest.detectors.kinds.window import Windows as Windows
