import controlgym


def make(system: str, **settings: object) -> object:
    return controlgym.make(system, **settings)
