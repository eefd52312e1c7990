from gpu_iforest.detectors import Settings, kind_of


def require_labelled(method: str) -> None:
    kind_of(Settings(method), True)
